"""Vendor collateral that the broker has verified and keeps."""

import threading
from collections.abc import Iterable, Sequence

from keyvouch_attest.evidence import Collateral


class CollateralCache:
    """The newest item of each slot, and the permanent ones. Verifiers check them at each use."""

    def __init__(self, saved: Iterable[Collateral]) -> None:
        self._lock = threading.Lock()
        self._slots: dict[str, tuple[Collateral, ...]] = {}
        for item in saved:
            self._slots[item.slot] = (*self._slots.get(item.slot, ()), item)
        self._unsaved: set[str] = set()
        self._revoked_at: dict[str, int] = {}
        self.revocations_seen = 0

    def bodies(self, slot: str) -> Sequence[bytes]:
        return [item.body for item in self._slots.get(slot, ())]

    def learn(self, verified: Iterable[Collateral]) -> None:
        for item in verified:
            if item.body not in self.bodies(item.slot):
                with self._lock:
                    self._add(item)

    def revoked_since(self, revocations_seen: int, used: Iterable[Collateral]) -> bool:
        if revocations_seen == self.revocations_seen:
            return False
        return any(self._revoked_at.get(item.slot, 0) > revocations_seen for item in used)

    def take_unsaved(self) -> dict[str, Sequence[Collateral]]:
        with self._lock:
            slots, self._unsaved = self._unsaved, set()
            return {slot: self._slots[slot] for slot in slots}

    def mark_unsaved(self, slots: Iterable[str]) -> None:
        with self._lock:
            self._unsaved.update(slots)

    def _add(self, new: Collateral) -> None:
        held = self._slots.get(new.slot, ())
        if any(item.body == new.body for item in held):
            return
        if not new.permanent:
            if any(not item.permanent and _rank(item) >= _rank(new) for item in held):
                return
            held = tuple(item for item in held if item.permanent)
        self._slots[new.slot] = (*held, new)
        self._unsaved.add(new.slot)
        if new.revokes:
            self._revoked_at[new.slot] = self.revocations_seen + 1
            self.revocations_seen += 1


def _rank(item: Collateral) -> tuple[float, bool]:
    return item.issued_at.timestamp(), item.revokes
