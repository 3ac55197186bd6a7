"""The clock of every deadline. Nobody can set it, and all processes of a machine share it."""

import time

# Unlike the monotonic clock, this one also counts the time that the VM was suspended.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
# Timed waits do not count that time, so none may be longer than this.
LONGEST_WAIT = 1.0


def now() -> float:
    return time.clock_gettime(_CLOCK)


def wait_for(moment: float) -> float:
    """How long to wait before looking at the clock again."""
    return min(LONGEST_WAIT, max(0.0, moment - now()))
