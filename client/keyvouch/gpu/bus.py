"""Reaching a sandbox's mock GPUs: one socket, beside its profile, that only its user can open."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from keyvouch.gpu.errors import GpuLost, NoMockGpu
from keyvouch.gpu.ring import LANES, Doorbell, Ring, deadline_in, doorbell_pair
from keyvouch_attest.files import PRIVATE

SOCKET = "gpus.sock"
PRESENT, ABSENT = b"+", b"-"  # the answer to an address, which is the SHA-256 of a device's key
MESSAGE_BYTES = 4096
CONNECT_SECONDS = 30.0  # the first caller waits for Python to start


def listen(directory: Path) -> socket.socket:
    (directory / SOCKET).unlink(missing_ok=True)
    with _new_socket(directory) as (listener, path):
        listener.bind(path)
        (directory / SOCKET).chmod(PRIVATE)  # nobody can connect before `listen`
        listener.listen()
    return listener


def connect(directory: Path, address: bytes) -> Doorbell:
    try:
        with _new_socket(directory) as (end, path):
            end.setblocking(False)
            end.connect(path)
            bus = Doorbell(end)
            bus.send(address)
            if bus.receive(len(PRESENT), deadline_in(CONNECT_SECONDS)) != PRESENT:
                raise NoMockGpu(
                    "no mock GPU has the key that was attested: "
                    "a sandbox runs only the GPUs of its own machine"
                )
    except OSError as error:
        raise NoMockGpu(
            f"no mock GPUs are running in {directory} ({error.strerror}): "
            "they come with `keyvouch sandbox`, and not with a simulator alone"
        ) from None
    return bus


def send_hello(bus: Doorbell, hello: bytes, stack: ExitStack) -> tuple[Ring, list[Doorbell]]:
    """Make a ring and a doorbell for each lane, and share them. `stack` closes our ends."""
    with ExitStack() as theirs:
        descriptors, doorbells = [Ring.allocate()], []
        theirs.callback(os.close, descriptors[0])
        ring = stack.enter_context(closing(Ring(descriptors[0])))
        for _ in range(LANES):
            near, far = doorbell_pair()
            doorbells.append(Doorbell(stack.enter_context(near)))
            descriptors.append(theirs.enter_context(far).fileno())
        try:
            socket.send_fds(bus.socket, [hello], descriptors)
        except OSError:
            raise GpuLost("the GPU hung up before the key exchange") from None
    return ring, doorbells


def receive_hello(bus: Doorbell, stack: ExitStack) -> tuple[bytes, Ring, list[Doorbell]]:
    bus.wait(deadline_in(CONNECT_SECONDS))
    hello, descriptors, _, _ = socket.recv_fds(bus.socket, MESSAGE_BYTES, 1 + LANES)
    with ExitStack() as originals:
        for descriptor in descriptors:
            originals.callback(os.close, descriptor)
        if len(descriptors) != 1 + LANES:
            raise GpuLost("the job brought no ring of bounce buffers")
        ring = stack.enter_context(closing(Ring(descriptors[0])))
        ends = (socket.fromfd(n, socket.AF_UNIX, socket.SOCK_SEQPACKET) for n in descriptors[1:])
        return hello, ring, [Doorbell(stack.enter_context(end)) for end in ends]


@contextmanager
def _new_socket(directory: Path) -> Iterator[tuple[socket.socket, str]]:
    """A socket, closed on failure, and a path that fits in 108 bytes however deep the folder is."""
    if sys.platform != "linux":
        raise NoMockGpu("mock GPUs need Linux")
    folder = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    end = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        yield end, f"/proc/self/fd/{folder}/{SOCKET}"
    except BaseException:
        end.close()
        raise
    finally:
        os.close(folder)
