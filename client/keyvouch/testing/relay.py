"""One GPU channel, cut in two: the job and the device each share a ring with the host alone."""

import mmap
import select
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from keyvouch.gpu import bus
from keyvouch.gpu.errors import GpuError
from keyvouch.gpu.ring import (
    BELL,
    LANES,
    SEALED_BYTES,
    SLOTS,
    Direction,
    Doorbell,
    Ring,
    deadline_in,
    slot_start,
)

_RACE_TURNS = 20  # even, so that the last one restores the true value


@dataclass(frozen=True)
class Buffer:
    """One bounce buffer, as the host saw it."""

    channel: int  # in the order in which they were opened
    lane: int
    direction: Direction
    data: bytes


class Relay:
    def __init__(self, number: int, job: Doorbell, record: Callable[[bytes], None]) -> None:
        self.number, self._job, self._record = number, job, record
        # Both by the direction that ends there.
        self._rings: dict[Direction, Ring] = {}
        self._doorbells: dict[Direction, list[Doorbell]] = {}
        ways = [(lane, direction) for lane in range(LANES) for direction in Direction]
        self._read, self._written, self._credit = (dict.fromkeys(ways, 0) for _ in range(3))

    def run(
        self,
        directory: Path,
        route: Callable[[bytes], bytes],
        intercept: Callable[["Relay", Buffer], None],
    ) -> None:
        with self._job.socket, suppress(GpuError), ExitStack() as stack:
            gpu = bus.connect(directory, route(self._hear(self._job)))
            stack.enter_context(gpu.socket)
            self._job.send(bus.PRESENT)
            self._connect(gpu, stack)
            try:
                self._job.send(self._hear(gpu))
                self._carry(intercept)
            finally:
                self._wind_up(gpu)

    def hang_up(self) -> None:
        self._job.hang_up()

    def deliver(self, lane: int, direction: Direction, data: bytes, *, race: bool = False) -> None:
        """Hand over a buffer. With `race`, keep changing it for as long as it may be read."""
        way, memory = (lane, direction), self._rings[direction].memory
        start = slot_start(lane, direction, self._written[way])
        memory[start : start + len(data)] = data
        self._written[way] += 1
        self._ring(lane, direction, len(data))
        for turn in range(_RACE_TURNS if race else 0):
            memory[start + len(data) // 2] = data[len(data) // 2] ^ (~turn & 1)
            time.sleep(0)  # lets a job in this same process read

    def _connect(self, gpu: Doorbell, stack: ExitStack) -> None:
        hello, self._rings[Direction.TO_JOB], jobs = bus.receive_hello(self._job, stack)
        self._record(hello)
        self._rings[Direction.TO_GPU], gpus = bus.send_hello(gpu, hello, stack)
        self._doorbells = {Direction.TO_JOB: jobs, Direction.TO_GPU: gpus}

    def _carry(self, intercept: Callable[["Relay", Buffer], None]) -> None:
        poll, sources = select.poll(), {}
        for lane, direction in self._read:
            doorbell = self._doorbells[direction.opposite][lane]
            sources[doorbell.socket.fileno()] = doorbell, lane, direction
            poll.register(doorbell.socket, select.POLLIN)
        poll.register(self._job.socket, select.POLLIN)
        while source := sources.get(poll.poll()[0][0]):
            doorbell, lane, direction = source
            for credit, size in BELL.iter_unpack(self._hear(doorbell)):
                self._credit[lane, direction] = credit
                if size:
                    intercept(self, self._take(lane, direction, size))
                else:
                    self._ring(lane, direction, 0)

    def _take(self, lane: int, direction: Direction, size: int) -> Buffer:
        start = slot_start(lane, direction, self._read[lane, direction])
        self._read[lane, direction] += 1
        data = self._rings[direction.opposite].memory[start : start + size]
        return Buffer(self.number, lane, direction, data)

    def _ring(self, lane: int, direction: Direction, size: int) -> None:
        self._doorbells[direction][lane].send(BELL.pack(self._credit[lane, direction], size))

    def _wind_up(self, gpu: Doorbell) -> None:
        if self._rings[Direction.TO_GPU].alarmed:
            self._rings[Direction.TO_JOB].raise_alarm()
        for ring in self._rings.values():
            self._record_slots(ring)
        for doorbells in self._doorbells.values():
            for doorbell in doorbells:
                doorbell.hang_up()
        gpu.wait(deadline_in(bus.CONNECT_SECONDS))  # it hangs up once it has wiped its memory

    def _record_slots(self, ring: Ring) -> None:
        """Whatever was left there, announced or not, up to where the memory was never touched."""
        for (lane, direction), slot in product(self._read, range(SLOTS)):
            start = slot_start(lane, direction, slot)
            untouched = ring.memory.find(bytes(mmap.PAGESIZE), start, start + SEALED_BYTES)
            self._record(ring.memory[start : start + SEALED_BYTES if untouched < 0 else untouched])

    def _hear(self, doorbell: Doorbell) -> bytes:
        message = doorbell.receive(bus.MESSAGE_BYTES, None)
        self._record(message)
        return message
