"""Processes that die, stop, fork or are interrupted; and the sandbox's care of its GPUs."""

import dataclasses
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import keyvouch
from keyvouch.cli.sandbox import _size
from keyvouch.gpu import ChannelClosed, GpuFull, GpuLost, GpuStalled, NoMockGpu, bus, cipher
from keyvouch.gpu.ring import BUFFER_BYTES, LANES
from keyvouch.testing import Sandbox
from tests.client.gpus import MIB, eventually, is_running, noise, rings_in, round_trip

DATA = noise(3 * BUFFER_BYTES)
LIMIT = 16 * MIB
KEY = "dev/faults"
PRELUDE = f"""
import os, sys, keyvouch
job = keyvouch.attest([{KEY!r}])
assert len(job.gpus) == 2 and "numpy" not in sys.modules
import numpy as np
gpu, data = job.gpus[0], np.arange(100_000)
handle = gpu.upload(data)
"""


@pytest.fixture(scope="module")
def box(keyvouch_session):
    keyvouch_session.create_key(KEY)
    return keyvouch_session


@pytest.fixture
def job(box):
    with box.attest([KEY]) as job:
        yield job


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def start_job(box, script):
    command = [sys.executable, "-c", PRELUDE + script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | box.environment, **pipes)


def test_only_the_sandboxs_user_may_connect(box):
    assert stat.S_IMODE((box.directory / bus.SOCKET).stat().st_mode) == 0o600


@pytest.mark.slow
def test_a_sandbox_too_deep_for_a_sockets_address_runs_and_ends_its_gpus(tmp_path):
    with Sandbox(tmp_path / ("deep" * 30), gpu_memory=LIMIT) as box:
        left_open = box.attest([box.create_key(KEY)])
        _, limit, pid = left_open.gpus[0].status()
        rack = parent_of(pid)
    assert limit == LIMIT
    assert not is_running(pid)
    assert not is_running(rack)
    assert not (box.directory / bus.SOCKET).exists()
    left_open.close()


@pytest.fixture
def small_gpus(box):
    """The command changes the limit of the running sandbox, for devices that start afterwards."""
    with box.attest([KEY]) as job:
        pid = job.gpus[0].status().pid
    eventually(lambda: not is_running(pid))
    box.run("sandbox", box.directory, "--gpu-memory", "16MiB", "--", "true")
    yield
    (box.directory / "gpus.toml").unlink()


@pytest.mark.slow
def test_the_memory_limit_covers_all_jobs_and_a_drop_makes_room_at_once(box, small_gpus, job):
    gpu, everything = job.gpus[0], np.zeros(LIMIT, np.uint8)
    for _ in range(3):
        gpu.upload(everything)
    handle = gpu.upload(everything)
    with box.attest([KEY]) as other:
        for array in (DATA[:1], DATA):
            with pytest.raises(GpuFull, match="0 of 16,777,216 are free"):
                other.gpus[0].upload(array)
        handle.free()
        assert np.array_equal(round_trip(other.gpus[0], DATA), DATA)


def test_a_bad_memory_limit_is_refused(tmp_path):
    with pytest.raises(keyvouch.InputError, match="gpu_memory"):
        Sandbox(tmp_path, gpu_memory=0)
    sizes = ("1024", "1kib", " 1 KiB ", "1.024KB", "1024B")
    assert {_size(text) for text in sizes} == {1024}
    for text in ("1,5GiB", "8 GiB each", "-1", "8Gi", "much", ""):
        with pytest.raises(keyvouch.InputError, match="--gpu-memory takes a size"):
            _size(text)


def test_a_killed_gpu_fails_every_waiting_thread_and_is_replaced(box, job):
    gpu, pid = job.gpus[0], job.gpus[0].status().pid
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: "(stopped)" in Path(f"/proc/{pid}/status").read_text())
    with ThreadPoolExecutor(2 * LANES) as pool:
        calls = [pool.submit(gpu.upload, DATA) for _ in range(2 * LANES)]
        time.sleep(0.05)
        os.kill(pid, signal.SIGKILL)
        assert {type(call.exception(60)) for call in calls} == {GpuLost}
    job.gpus[1].status()
    eventually(lambda: not Path(f"/proc/{pid}").exists())
    with box.attest([KEY]) as later:
        assert np.array_equal(round_trip(later.gpus[0], DATA), DATA)


@pytest.mark.slow
def test_a_device_that_loses_its_rack_hangs_up_before_it_wipes(box, job):
    def download_for_ever():
        while True:
            assert gpu.download(ones).all()

    gpu, pid = job.gpus[0], job.gpus[0].status().pid
    ones = gpu.upload(np.ones(100))
    _long_to_wipe = gpu.upload(np.broadcast_to(np.ones(MIB, np.uint8), (400, MIB)))
    os.kill(parent_of(pid), signal.SIGKILL)
    with pytest.raises(GpuLost):
        download_for_ever()
    eventually(lambda: not is_running(pid))
    with box.attest([KEY]) as later:
        assert np.array_equal(round_trip(later.gpus[0], DATA), DATA)


def test_a_stopped_gpu_is_a_stall_even_in_the_key_exchange(box, job, monkeypatch):
    gpu, pid = job.gpus[0], job.gpus[0].status().pid
    gpu.timeout = 0.1
    monkeypatch.setattr(bus, "CONNECT_SECONDS", 0.1)
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: "(stopped)" in Path(f"/proc/{pid}/status").read_text())
        with pytest.raises(GpuStalled):
            gpu.upload(DATA)
        with box.attest([KEY]) as other, pytest.raises(GpuStalled):
            other.gpus[0]
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: not is_running(pid))


@pytest.mark.slow
def test_a_long_multiply_is_not_a_stall(job):
    gpu, size, took = job.gpus[0], 500, 0
    gpu.timeout = 3
    while took < 1.2 * gpu.timeout:  # however fast this machine is
        size += size // 4
        ones, start = gpu.upload(np.ones((size, size), np.float16)), time.monotonic()
        product = gpu.matmul(ones, ones)
        took = time.monotonic() - start
    assert np.all(gpu.download(product) == np.float16(size))


def test_an_interrupt_closes_the_channel_before_a_nonce_can_repeat(job, monkeypatch):
    def interrupted(self, plain, sealed):
        seal(self, plain, sealed)
        if len(plain) == BUFFER_BYTES:
            raise KeyboardInterrupt

    gpu, seal = job.gpus[0], cipher.Cipher.seal
    monkeypatch.setattr(cipher.Cipher, "seal", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gpu.upload(DATA)
    with pytest.raises(ChannelClosed, match="KeyboardInterrupt cut a call short"):
        gpu.status()


def test_an_interrupted_download_leaves_no_part_of_an_array(job, monkeypatch):
    def interrupted(self, sealed, plain):
        unseal(self, sealed, plain)
        if len(plain) == BUFFER_BYTES:
            raise KeyboardInterrupt

    handle, out, unseal = job.gpus[0].upload(DATA), np.ones_like(DATA), cipher.Cipher.open
    monkeypatch.setattr(cipher.Cipher, "open", interrupted)
    with pytest.raises(KeyboardInterrupt):
        job.gpus[0].download(handle, out=out)
    assert not out.any()


@pytest.mark.slow
def test_a_forked_child_cannot_use_its_parents_counters(box):
    script = """
from keyvouch.gpu import BadHandle, ChannelClosed
from keyvouch.gpu.cipher import Cipher
inherited = Cipher(bytes(32), 100)
if os.fork() == 0:
    for call in (
        lambda: gpu.upload(data),
        lambda: inherited.seal(b"", memoryview(bytearray(16))),
        lambda: job.gpus[0].download(handle),
    ):
        try:
            call()
        except (ChannelClosed, BadHandle) as error:
            print(error)
    print((job.gpus[0].download(job.gpus[0].upload(data)) == data).all())
    del handle
    job.close()
    sys.exit()
os.wait()
print((gpu.download(handle) == data).all())
"""
    with start_job(box, script) as process:
        lines = process.stdout.read().splitlines()
    foreign = "the handle belongs to another GPU, job or process"
    assert lines == [cipher.FORKED, cipher.FORKED, foreign, "True", "True"]


@pytest.mark.slow
def test_a_job_killed_in_mid_work_leaves_no_process_or_shared_memory(box, job):
    script = """
lonely = job.gpus[1]
ones, pid = lonely.upload(np.ones((1800, 1800), np.float16)), lonely.status().pid
if os.fork() == 0:  # a worker that outlives it
    print(pid, os.getpid(), flush=True)
    sys.stdin.read()
    os._exit(0)
lonely.timeout = 100
lonely.matmul(ones, ones)
"""
    gpu = job.gpus[0]
    with start_job(box, script) as process:
        lonely, worker = map(int, process.stdout.readline().split())
        shared = gpu.status()
        assert shared.used >= 800_000
        eventually(lambda: rings_in(shared.pid) == 2)
        time.sleep(0.1)
        process.kill()
        eventually(lambda: not is_running(lonely))
        eventually(lambda: (gpu.status().used, rings_in(shared.pid)) == (0, 1))
        assert rings_in(worker) == 0


def test_closing_a_job_frees_all_that_its_channels_held(box):
    def held():
        return len(list(Path("/proc/self/fd").iterdir())), rings_in("self")

    with box.attest([KEY]) as job:
        before = held()
        handle, pid = job.gpus[0].upload(DATA), job.gpus[0].status().pid
        assert held()[1] == before[1] + 1
    assert held()[0] <= before[0]
    assert held()[1] == before[1]
    eventually(lambda: not is_running(pid))
    assert handle.shape == DATA.shape


def test_without_a_mock_gpu_the_error_says_why(box, tmp_path):
    profile = shutil.copy(box.profile, tmp_path)
    with keyvouch.attest([KEY], profile=profile, simulator=box.machine) as job:
        assert len(job.gpus) == 2
        with pytest.raises(NoMockGpu, match="not with a simulator alone"):
            job.gpus[0]
        job._lease.update(lambda term: dataclasses.replace(term, simulated=False))
        with pytest.raises(NoMockGpu, match="driver encrypts"):
            job.gpus[0]


def test_switches_are_not_gpus_and_only_the_sandboxs_own_gpus_run(box, monkeypatch):
    monkeypatch.setattr(box, "machine", box.machine.changed(gpus=8, gpu_mode="ppcie"))
    assert len(box.machine.report_devices(bytes(32))) == 12
    with box.attest([box.create_key("dev/switches")]) as job:
        assert len(job.gpus) == 8
        job.gpus[1].status()
        with pytest.raises(NoMockGpu, match="own machine"):
            job.gpus[2]
