"""Start-up of the package and its commands, and a whole release, against the bare work."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from bench.measure import Row, medians
from keyvouch.testing import Sandbox

KEYVOUCH = Path(sys.executable).with_name("keyvouch")


def run():
    with tempfile.TemporaryDirectory() as folder, Sandbox(folder, gpus=8) as box:
        box.create_key("dev/model")
        return [*_commands(box), _release(box)]


def _commands(box):
    call = partial(
        subprocess.run, check=True, capture_output=True, env=os.environ | box.environment
    )
    attest = "import keyvouch; keyvouch.attest(['dev/model'])"
    commands = {
        "import keyvouch": ([sys.executable, "-c", "import keyvouch"], "under 0.3 s"),
        "keyvouch --help": ([KEYVOUCH, "--help"], "under 0.3 s"),
        "keyvouch key list": ([KEYVOUCH, "key", "list"], ""),
        "keyvouch policy draft": ([KEYVOUCH, "policy", "draft"], ""),
        "New process that attests, 8 GPUs": ([sys.executable, "-c", attest], ""),
    }
    contenders = {work: partial(call, command) for work, (command, _) in commands.items()}
    seconds = medians(9, bare=partial(call, [sys.executable, "-c", "pass"]), **contenders)
    bare = seconds["bare"]
    for work, (_, target) in commands.items():
        ours = seconds[work]
        yield Row(work, f"{ours:.3f} s", f"bare Python {bare:.3f} s", f"{ours / bare:.1f}x", target)


def _release(box):
    key, algorithm = ec.generate_private_key(ec.SECP384R1()), ec.ECDSA(hashes.SHA384())
    public = key.public_key()

    def signatures():
        for _ in range(9):
            public.verify(key.sign(bytes(4096), algorithm), bytes(4096), algorithm)

    seconds = medians(200, ours=lambda: box.attest(["dev/model"]).close(), floor=signatures)
    return Row(
        "attest(), 8 GPUs: TLS, evidence, decision, synced log",
        f"{seconds['ours'] * 1000:.1f} ms",
        f"make and check 9 signatures {seconds['floor'] * 1000:.1f} ms",
        f"{seconds['ours'] / seconds['floor']:.1f}x",
        "",
    )
