"""Which refusals get a log entry of their own. The rest are counted, so none can fill the disk."""

import threading
from collections import Counter
from collections.abc import Iterable

_COST_BYTES = 256 << 10  # a denial costs one token, and one more for each of these that it brings
_MACHINE_BURST, _MACHINE_PER_MINUTE = 64, 2
_FLEET_BURST, _FLEET_PER_MINUTE = 16_384, 120


class Refusals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._spent_by_machine: Counter[str] = Counter()
        self._spent_by_fleet = 0

    def admit(self, machine: str, request_bytes: int) -> bool:
        """Whether a genuine machine's denial is logged with its evidence."""
        cost = 1 + request_bytes // _COST_BYTES
        with self._lock:
            if self._spent_by_machine[machine] + cost > _MACHINE_BURST:
                return False
            if self._spent_by_fleet + cost > _FLEET_BURST:
                return False
            self._spent_by_machine[machine] += cost
            self._spent_by_fleet += cost
            return True

    def count(self, rules: Iterable[str] | Counter[str]) -> None:
        with self._lock:
            self._counts.update(rules)

    def end_minute(self) -> Counter[str]:
        """Refill the allowances, and hand over the counts."""
        with self._lock:
            refill = dict.fromkeys(self._spent_by_machine, _MACHINE_PER_MINUTE)
            self._spent_by_machine -= Counter(refill)
            self._spent_by_fleet = max(0, self._spent_by_fleet - _FLEET_PER_MINUTE)
            counts, self._counts = self._counts, Counter()
            return counts
