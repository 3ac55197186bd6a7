"""What the tests of sealed files share."""

import hashlib
import random

from keyvouch.sealed import SealedFiles
from keyvouch_attest.keys import Key, KeyId

SEGMENT = 1 << 20
FIRST = SEGMENT - 56  # plaintext bytes in segment 0
LATER = SEGMENT - 16


def make_key(name, version=1, broker="b" * 64, test=True):
    key_id = KeyId(broker, name, version)
    return Key(key_id, test, hashlib.sha256(repr(key_id).encode()).digest())


MODEL, DATA = make_key("acme/gpt2"), make_key("clinic/scans")


def job_with(*keys, simulated=False):
    return SealedFiles(keys or [MODEL], simulated=simulated)


def noise(size):
    return random.Random(size).randbytes(size)


def write(job, path, data):
    with job.open(path, "wb") as file:
        file.write(data)
    return path


def read(job, path, **options):
    with job.open(path, **options) as file:
        return file.read()


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def plant(root, files):
    root.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def snapshot(root):
    """Everything under a folder, hidden names included: a file's bytes, or else None."""
    return {
        str(path.relative_to(root)): path.read_bytes() if path.is_file() else None
        for path in root.rglob("*")
    }
