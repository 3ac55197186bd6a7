"""What the tests of the GPU channel share."""

import time
from pathlib import Path

import numpy as np

MIB = 1 << 20


def noise(size):
    return np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)


def round_trip(gpu, array):
    return gpu.download(gpu.upload(array))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def rings_in(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("keyvouch-ring")
