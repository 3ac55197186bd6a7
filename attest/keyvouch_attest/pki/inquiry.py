"""What the parts of one machine share while they are verified."""

from collections.abc import Sequence
from datetime import timedelta

from keyvouch_attest.evidence import Trust
from keyvouch_attest.framing import sha256

_CLOCK_SKEW = timedelta(seconds=30)


class Inquiry:
    """One verification, on one thread. Eight GPUs read and hash their common collateral once."""

    def __init__(self, trust: Trust) -> None:
        self.now = trust.now
        self.latest_issue = trust.now + _CLOCK_SKEW  # a vendor's clock may run ahead of ours
        self.simulator_roots = trust.simulator_roots
        self._read = trust.stored
        self._stored: dict[str, Sequence[bytes]] = {}
        self._digests: dict[tuple[int, bytes], tuple[bytes, bytes]] = {}

    def stored(self, slot: str) -> Sequence[bytes]:
        bodies = self._stored.get(slot)
        if bodies is None:
            bodies = self._stored[slot] = self._read(slot)
        return bodies

    def digest(self, body: bytes) -> bytes:
        # Comparing is some twenty times faster than hashing, even for a dictionary.
        hint = (len(body), body[200:216])
        known = self._digests.get(hint)
        if known is None or known[0] != body:
            known = self._digests[hint] = (body, sha256(body))
        return known[1]
