"""`keyvouch run`, against what no Python client can avoid, and what its descendants pay."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from bench.measure import Row, medians
from keyvouch.testing import Sandbox

KEYVOUCH = Path(sys.executable).with_name("keyvouch")
IMPORTS = "import typer, grpc, pydantic, nacl.signing, cryptography.x509, google.protobuf.any_pb2"
ATTEST = """
import keyvouch, statistics, time

def seconds():
    start = time.perf_counter()
    keyvouch.attest(["dev/model"]).close()
    return time.perf_counter() - start

print(statistics.median(seconds() for _ in range(50)))
"""


def run():
    with tempfile.TemporaryDirectory() as folder, Sandbox(folder, gpus=8) as box:
        under_run = [KEYVOUCH, "run", "--key", box.create_key("dev/model"), "--"]
        call = partial(subprocess.check_output, env=os.environ | box.environment)
        seconds = medians(
            9,
            ours=partial(call, [*under_run, "true"]),
            floor=partial(call, [sys.executable, "-c", IMPORTS]),
        )
        attest = [sys.executable, "-c", ATTEST]
        served, direct = float(call(under_run + attest)), float(call(attest))
    return [
        Row(
            "keyvouch run -- true, 8 simulated GPUs",
            f"{seconds['ours']:.2f} s",
            f"importing its libraries {seconds['floor']:.2f} s",
            f"{seconds['ours'] / seconds['floor']:.1f}x",
            "under 1 s",
        ),
        Row(
            "attest() under keyvouch run",
            f"{served * 1000:.1f} ms",
            f"a release of its own {direct * 1000:.1f} ms",
            f"{served / direct:.2f}x",
            "",
        ),
    ]
