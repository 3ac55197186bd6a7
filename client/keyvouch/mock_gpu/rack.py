"""Hands each connection to its GPU's process, which lives for as long as it has any."""

import multiprocessing
import selectors
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess

from keyvouch.gpu import bus
from keyvouch.gpu.ring import doorbell_pair
from keyvouch.mock_gpu.device import Device
from keyvouch.mock_gpu.settings import GpuSettings
from keyvouch.sandbox.folder import Folder
from keyvouch_attest.errors import KeyvouchError
from keyvouch_attest.framing import sha256
from keyvouch_attest.profile import Profile
from keyvouch_attest.sim import SimulatedMachine
from keyvouch_attest.sim.device_keys import device_keys

_WIPE_SECONDS = 2.0


@dataclass
class _Running:
    process: BaseProcess
    control: socket.socket
    channels: int = 0


class Rack:
    """It has one thread, so it can fork, and eight GPUs cost one start of Python."""

    def __init__(self, folder: Folder, listener: socket.socket) -> None:
        self._folder, self._listener = folder, listener
        self._selector = selectors.PollSelector()
        self._running: dict[bytes, _Running] = {}

    def run(self, lifeline: int) -> None:
        """Serve until the other end of `lifeline` is closed."""
        self._selector.register(lifeline, selectors.EVENT_READ, sys.exit)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        try:
            while True:
                self._selector.select()[0][0].data()
        finally:
            self._close_sockets()
            deadline = time.monotonic() + _WIPE_SECONDS
            for process in multiprocessing.active_children():
                process.join(deadline - time.monotonic())
                process.kill()

    def _accept(self) -> None:
        job, _ = self._listener.accept()
        self._selector.register(job, selectors.EVENT_READ, partial(self._route, job))

    def _route(self, job: socket.socket) -> None:
        try:
            address = job.recv(bus.MESSAGE_BYTES)
            if self._hand_over(job, address) or (
                self._start(address) and self._hand_over(job, address)
            ):
                return
            job.send(bus.ABSENT)
        except (KeyvouchError, OSError) as error:
            print(f"a job could not reach its mock GPU: {error}", file=sys.stderr)
        finally:
            self._selector.unregister(job)
            job.close()

    def _hand_over(self, job: socket.socket, address: bytes) -> bool:
        if gpu := self._running.get(address):
            with suppress(ConnectionError):  # it has just died
                socket.send_fds(gpu.control, [b"."], [job.fileno()])
                gpu.channels += 1
                return True
        return False

    def _start(self, address: bytes) -> bool:
        # Read anew each time: someone may have changed the machine since.
        keys = device_keys(SimulatedMachine.load(self._folder.machine))
        key = next((key for key in keys if sha256(key.public) == address), None)
        if key is None:
            return False
        broker = Profile.load(self._folder.profile).log_key
        device = Device(key, broker, GpuSettings.load(self._folder.gpu_settings).memory)
        near, far = doorbell_pair()
        near.setblocking(False)  # a stopped GPU must not hold up the others

        def power_on() -> None:
            near.close()
            self._close_sockets()
            device.run(far)

        with far:
            process = multiprocessing.get_context("fork").Process(target=power_on)
            process.start()
        gpu = self._running[address] = _Running(process, near)
        self._selector.register(near, selectors.EVENT_READ, partial(self._hear, address, gpu))
        return True

    def _hear(self, address: bytes, gpu: _Running) -> None:
        """One of a GPU's channels has ended, or its process has."""
        alive = False
        with suppress(ConnectionError):
            alive = bool(gpu.control.recv(1))
        gpu.channels -= 1
        if alive and gpu.channels:
            return
        if self._running.get(address) is gpu:
            del self._running[address]
        if alive:
            gpu.control.shutdown(socket.SHUT_WR)
        else:
            self._selector.unregister(gpu.control)
            gpu.control.close()
            gpu.process.join()

    def _close_sockets(self) -> None:
        for watched in list(self._selector.get_map().values()):
            if isinstance(watched.fileobj, socket.socket):
                watched.fileobj.close()
