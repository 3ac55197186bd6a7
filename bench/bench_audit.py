"""`keyvouch audit verify` on synthetic logs, against reading and hashing the same files."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from bench.measure import Row, medians
from keyvouch import audit
from tests.client.audit_logs import SyntheticLog

COMMAND = Path(sys.executable).parent / "keyvouch"
# A child's peak memory starts from its parent's, so a small parent stands in between.
PEAK_KIB = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def read_and_hash(paths):
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")


def measure(size, gpus):
    """Seconds for ours and for the floor, the export's megabytes, and our peak MiB."""
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "export")
        with mock.patch.dict(os.environ, XDG_STATE_HOME=scratch):
            log = SyntheticLog(size, gpus=gpus, machines=1000)
            audit.export(log, directory)
            command = [COMMAND, "audit", "verify", directory, "--broker-key", str(log.log_key)]
            del log
            paths = [path for path in directory.rglob("*") if path.is_file()]
            seconds = medians(
                3,
                ours=lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL),
                floor=lambda: read_and_hash(paths),
            )
            peak = int(subprocess.check_output([sys.executable, "-c", PEAK_KIB, *command])) / 1024
        return seconds["ours"], seconds["floor"], sum(p.stat().st_size for p in paths) / 1e6, peak


def run():
    rows, seconds = [], {}
    for size, gpus in ((10_000, 1), (100_000, 1), (20_000, 8)):
        seconds[size], floor, megabytes, peak = measure(size, gpus)
        rows.append(
            Row(
                f"audit verify, {size:,} entries, SNP + {gpus} GPU, {megabytes:,.0f} MB",
                f"{seconds[size]:.2f} s, {peak:.0f} MiB",
                f"read and hash: {floor:.2f} s",
                f"{seconds[size] / floor:.1f}x the floor",
                "under 300 MiB",
            )
        )
    large, small = seconds[100_000], seconds[10_000]
    growth = f"{large:.2f} s", f"a tenth: {small:.2f} s", f"{large / small:.1f}x", "at most 10x"
    return [*rows, Row("audit verify, ten times the entries", *growth)]
