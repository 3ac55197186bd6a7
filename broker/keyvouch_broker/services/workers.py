"""Threads for CPU work, behind a queue that cannot grow without bound."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from keyvouch_attest.errors import Reason, RetryLater

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 3
_QUEUE_LIMIT = 1024
_QUEUE_BYTES = 256 << 20


class Workers:
    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._queued = self._queued_bytes = 0  # touched only on the event loop

    async def run(self, work: Callable[[], T], request_bytes: int = 0) -> T:
        """Work that is cancelled while it waits never starts."""
        if self._queued >= _QUEUE_LIMIT or self._queued_bytes + request_bytes > _QUEUE_BYTES:
            raise _busy()
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS

        def run_unless_late() -> T:
            if time.monotonic() > deadline:
                raise _busy()
            return work()

        self._queued += 1
        self._queued_bytes += request_bytes
        try:
            return await asyncio.wrap_future(self._pool.submit(run_unless_late))
        finally:
            self._queued -= 1
            self._queued_bytes -= request_bytes

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _busy() -> RetryLater:
    return RetryLater([Reason("broker.busy", "the broker is overloaded")])
