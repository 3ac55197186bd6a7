"""What the parts of one machine share while they are verified."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from keyvouch_attest.evidence import Trust
from keyvouch_attest.wants import Needs, Want

CLOCK_SKEW = timedelta(seconds=30)  # a vendor's clock may run ahead of ours
_ADVICE = "; to get it: keyvouch admin collateral fetch DIR --complete NEW_DIR"


class Inquiry:
    """One verification, on one thread. It reads each slot of the store once."""

    def __init__(self, trust: Trust) -> None:
        self.now = trust.now
        self.latest_issue = trust.now + CLOCK_SKEW
        self.simulator_roots = trust.simulator_roots
        self.needs = trust.needs
        self.advice = _ADVICE if trust.needs is None else ""  # where nobody is fetching
        self.read: dict[str, tuple[bytes, ...]] = {}
        self.dates: list[datetime] = []  # at which a verdict could change; see `Memory`
        self.confirmed: set[object] = set()  # earlier verdicts that are found to hold still
        self._trust = trust

    def apart(self) -> "Inquiry":
        """The same inquiry with nothing noted yet, to learn what one piece of work depends on."""
        return Inquiry(replace(self._trust, stored=self.stored, needs=self.needs and Needs()))

    def stored(self, slot: str) -> Sequence[bytes]:
        bodies = self.read.get(slot)
        if bodies is None:
            bodies = self.read[slot] = tuple(self._trust.stored(slot))
        return bodies

    def need(self, want: Want, *, lacking: bool) -> None:
        if self.needs is not None:
            self.needs.add(want, lacking=lacking)
