"""The broker's time, in the unit that the log records."""

import time
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def moment(time_ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=time_ms)
