"""Spreading segments over the CPU's cores. AES-GCM and file I/O release the interpreter lock."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

_MOST_THREADS = 16
_LEAST_ITEMS_PER_THREAD = 2
# Neighbouring segments share a huge page, which two threads would both fault in and clear.
_LONGEST_BATCH = 16


def thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, _MOST_THREADS)


def in_batches(
    items: range, work: Callable[[range], None], tick: Callable[[], None] = lambda: None
) -> None:
    """Call `work` on slices of `items`, and `tick` between them on the caller's thread.

    Threads last for one call, so no pool goes stale in a fork, or deadlocks in a signal handler
    that saves a checkpoint. None is still at work when this returns or raises.
    """
    threads = max(1, min(thread_count(), len(items) // _LEAST_ITEMS_PER_THREAD))
    length = max(1, min(_LONGEST_BATCH, len(items) // (2 * threads)))
    starts = iter(range(0, len(items), length))
    errors: list[BaseException] = []

    def drain(after_each: Callable[[], None] = lambda: None) -> None:
        for start in starts:
            if errors:
                return
            work(items[start : start + length])
            after_each()

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                drain()
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Lock() for _ in range(threads - 1)]
    try:
        with suppress(RuntimeError):  # no more threads to be had: the rest do the work
            for busy in helpers:
                threading.Thread(target=assist, args=(busy,), name="keyvouch-sealed").start()
        drain(tick)
    except BaseException as error:
        errors.append(error)
    # Helpers write into the caller's buffer, so not even Ctrl-C may cut this wait short.
    while helpers:
        try:
            with helpers[-1]:
                helpers.pop()
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]
