"""The job's end of a channel: its lanes, who holds which, and how it all ends."""

import copy
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from keyvouch.gpu import bus, handshake
from keyvouch.gpu.cipher import FORKED
from keyvouch.gpu.errors import (
    BadHandle,
    BadOperand,
    ChannelClosed,
    ChannelTampered,
    GpuFull,
    GpuLost,
    GpuNotAttested,
)
from keyvouch.gpu.lane import Lane, Message
from keyvouch.gpu.ring import Direction, deadline_in
from keyvouch_attest.errors import KeyvouchError
from keyvouch_attest.framing import sha256

T = TypeVar("T")

_REFUSALS = {kind.__name__: kind for kind in (BadHandle, BadOperand, GpuFull, GpuNotAttested)}
_FREES_PER_COMMAND = 4096
_SWEEP_SECONDS = 0.05  # a busy job's next command takes the frees along before then
_WIPE_SECONDS = 1.0

_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channel:
    """It takes no lock: a finaliser or a signal handler may call in at any point, on any thread."""

    def __init__(self, directory: Path, device_key: bytes) -> None:
        self.timeout = 10.0
        self.check_usable: Callable[[], None] = lambda: None  # raises once the lease is over
        self._failure: ChannelClosed | None = None
        self._dropped: set[int] = set()
        self._sweep_due = False
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._turns: SimpleQueue[None] = SimpleQueue()  # one for each idle lane
        self._idle = self._connect(directory, device_key)[::-1]
        self._doorbells = [lane.doorbell for lane in self._idle]
        for _ in self._idle:
            self._turns.put(None)
        _channels.add(self)
        threading.Thread(target=self._sweep, name="keyvouch-gpu", daemon=True).start()

    def _connect(self, directory: Path, device_key: bytes) -> list[Lane]:
        offer = handshake.Offer(device_key)
        with ExitStack() as on_failure:
            self._bus = bus.connect(directory, sha256(device_key))
            on_failure.enter_context(self._bus.socket)
            self._ring, doorbells = bus.send_hello(self._bus, offer.hello, on_failure)
            reply = self._bus.receive(bus.MESSAGE_BYTES, deadline_in(bus.CONNECT_SECONDS))
            keys = offer.finish(reply)
            on_failure.pop_all()
        return [Lane(self._ring, *each, keys, Direction.TO_GPU) for each in enumerate(doorbells)]

    def ask(self, command: Message) -> Message:
        return accepted(self.converse(lambda lane: self.request(lane, command)))

    def converse(self, talk: Callable[[Lane], T]) -> T:
        """Lend a lane to `talk`. Any exception leaves the counters in doubt, and ends it all."""
        self.check_usable()
        self.check_open()
        lane = None
        try:
            self._turns.get()
            self.check_open()
            lane = self._idle.pop()
            lane.timeout = self.timeout
            result = talk(lane)
            self._idle.append(lane)
            self._turns.put(None)
        except BaseException as error:
            self.close(self._explain(error))
            if lane:
                lane.doorbell.socket.close()
            if isinstance(error, Exception):
                self.check_open()
            raise
        if self._failure:  # closed meanwhile, while this lane was out
            self._close_idle()
        return result

    def command(self, lane: Lane, command: Message, *, data_follows: bool = False) -> set[int]:
        """Send it behind every free that is still unconfirmed, so that it finds their room."""
        dropped = list(self._dropped.copy())
        while len(dropped) > _FREES_PER_COMMAND:
            batch = [dropped.pop() for _ in range(_FREES_PER_COMMAND)]
            lane.send_message({"op": "status", "free": batch})
            self.reply(lane, set(batch))
        lane.send_message({**command, "free": dropped}, data_follows=data_follows)
        return set(dropped)

    def reply(self, lane: Lane, freed: set[int]) -> Message:
        reply = lane.receive_message()
        self._dropped -= freed
        while "working" in reply:
            reply = lane.receive_message()
        return reply

    def request(self, lane: Lane, command: Message) -> Message:
        return self.reply(lane, self.command(lane, command))

    def drop(self, allocation: int) -> None:
        if self._failure:
            return
        self._dropped.add(allocation)
        if not self._sweep_due:
            self._sweep_due = True
            self._wake.put(None)

    def _sweep(self) -> None:
        while not self._failure:
            self._wake.get()
            time.sleep(_SWEEP_SECONDS)
            self._sweep_due = False
            if self._dropped:
                with suppress(KeyvouchError):  # kept, and raised by the job's next call
                    self.ask({"op": "status"})

    def check_open(self) -> None:
        if self._failure:
            raise copy.copy(self._failure) from None

    def _explain(self, error: BaseException) -> ChannelClosed:
        with suppress(ValueError):  # the ring is unmapped, so an earlier failure stands
            if isinstance(error, GpuLost) and self._ring.alarmed:
                return ChannelTampered(
                    "the GPU refused a bounce buffer: the host changed, replayed or moved it"
                )
        if isinstance(error, ChannelClosed):
            return copy.copy(error)  # without the traceback, which holds the data
        return ChannelClosed(
            f"the GPU channel was closed when {type(error).__name__} cut a call short: attest again"
        )

    def close(self, why: ChannelClosed, *, wait: bool = False) -> None:
        """With `wait`, give the device a moment to wipe the allocations and hang up in turn."""
        if not self._failure:
            self._failure = why
            for doorbell in self._doorbells:
                doorbell.hang_up()
            if wait:
                with suppress(ChannelClosed):
                    self._bus.wait(deadline_in(_WIPE_SECONDS))
            self._bus.socket.close()
            self._ring.close()
            self._wake.put(None)
        self._turns.put(None)  # each waiter wakes, fails, and so wakes the next
        self._close_idle()

    def _close_idle(self) -> None:
        # A busy lane is left to its holder, whose descriptor must not be reused under it.
        with suppress(IndexError):
            while True:
                self._idle.pop().doorbell.socket.close()

    def _disown(self) -> None:
        """In a forked child: let go without hanging up, which would end the parent's channel."""
        self._failure = ChannelClosed(FORKED)
        self._idle.clear()
        for doorbell in (self._bus, *self._doorbells):
            doorbell.socket.close()
        self._ring.close()


def accepted(reply: Message) -> Message:
    if "error" in reply:
        raise _REFUSALS[reply["error"]](reply["message"])
    return reply


def _after_fork() -> None:
    for channel in _channels:
        channel._disown()


os.register_at_fork(after_in_child=_after_fork)
