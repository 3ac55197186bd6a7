"""Verdicts on collateral that many machines have in common.

An earlier verdict counts only while the brought and stored collateral is byte for byte the same,
the same roots are trusted, and no date in it has been passed. All three are checked each time.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Generic, TypeVar

from keyvouch_attest.pki.cache import Cache
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.wants import Want

T = TypeVar("T")

_EARLIEST, _LATEST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
_VARIANTS = 4  # of the collateral that machines bring on one topic


@dataclass(eq=False, slots=True)
class _Earlier(Generic[T]):
    question: object
    circumstances: tuple[frozenset[str], str]
    slots: list[str]
    stored: list[tuple[bytes, ...]]
    after: datetime
    before: datetime
    needs: tuple[tuple[Want, bool], ...]
    answer: T

    def holds(self, inquiry: Inquiry) -> bool:
        if not self.after < inquiry.now < self.before:
            return False
        if [*map(inquiry.stored, self.slots)] != self.stored:
            return False
        if self.circumstances != (inquiry.simulator_roots, inquiry.advice):
            return False
        if self.needs:
            _pass_on(self.needs, inquiry)
        return True


class Memory(Generic[T]):
    """The work must add to `inquiry.dates` each date that it compares with the time."""

    def __init__(self, topics: int) -> None:
        self._earlier: Cache[tuple[_Earlier[T], ...]] = Cache(topics)

    def recall(
        self, topic: Hashable, question: object, fits: Callable[[T], bool], inquiry: Inquiry
    ) -> T | None:
        """`topic` and `question` hold all the work's inputs, but for those that `fits` compares."""
        for each in self._earlier.get(topic) or ():
            if each.question != question or not fits(each.answer):
                continue
            if each in inquiry.confirmed or each.holds(inquiry):
                inquiry.confirmed.add(each)
                return each.answer
        return None

    def work_out(
        self, topic: Hashable, question: object, work: Callable[[Inquiry], T], inquiry: Inquiry
    ) -> T:
        apart, now = inquiry.apart(), inquiry.now
        try:
            answer = work(apart)
        finally:
            needs = tuple(apart.needs.proven.items()) if apart.needs else ()
            _pass_on(needs, inquiry)
        latest = _Earlier(
            question,
            (inquiry.simulator_roots, inquiry.advice),
            [*apart.read],
            [*apart.read.values()],
            max((date for date in apart.dates if date <= now), default=_EARLIEST),
            min((date for date in apart.dates if date >= now), default=_LATEST),
            needs,
            answer,
        )
        self._earlier.put(topic, topic, (latest, *(self._earlier.get(topic) or ()))[:_VARIANTS])
        return answer


def _pass_on(needs: Iterable[tuple[Want, bool]], inquiry: Inquiry) -> None:
    for want, lacking in needs:
        inquiry.need(want, lacking=lacking)
