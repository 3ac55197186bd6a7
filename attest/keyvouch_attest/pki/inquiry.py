"""What the parts of one machine share while they are verified."""

from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, TypeVarTuple

from keyvouch_attest.evidence import Trust
from keyvouch_attest.framing import sha256
from keyvouch_attest.wants import Want

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_CLOCK_SKEW = timedelta(seconds=30)
_ADVICE = "; to get it: keyvouch admin collateral fetch DIR --complete NEW_DIR"


class Inquiry:
    """One verification, on one thread. Eight GPUs hash and weigh their common collateral once."""

    def __init__(self, trust: Trust) -> None:
        self.now = trust.now
        self.latest_issue = trust.now + _CLOCK_SKEW  # a vendor's clock may run ahead of ours
        self.simulator_roots = trust.simulator_roots
        self.needs = trust.needs
        self.advice = _ADVICE if trust.needs is None else ""  # where nobody is fetching
        self._read = trust.stored
        self._answers: dict[Hashable, Any] = {}
        self._digests: dict[tuple[int, bytes], tuple[bytes, bytes]] = {}

    def once(
        self, question: Hashable, work: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """The answer that another part has had, if any. `question` must cover all of its inputs."""
        answer: T | None = self._answers.get(question)
        if answer is None:
            answer = self._answers[question] = work(*arguments)
        return answer

    def stored(self, slot: str) -> Sequence[bytes]:
        return self.once(slot, self._read, slot)

    def need(self, want: Want, *, lacking: bool) -> None:
        if self.needs is not None:
            self.needs.add(want, lacking=lacking)

    def digest(self, body: bytes) -> bytes:
        # Comparing is some twenty times faster than hashing, even for a dictionary.
        hint = (len(body), body[200:216])
        known = self._digests.get(hint)
        if known is None or known[0] != body:
            known = self._digests[hint] = (body, sha256(body))
        return known[1]
