"""What a verifier would like from a vendor's service, as plain data. Someone else fetches it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from keyvouch_attest.evidence import Collateral
    from keyvouch_attest.pki.inquiry import Inquiry

WantId = tuple[str, str, tuple[str, ...]]


class Want(NamedTuple):
    """One question for a vendor, with all that is needed to check the answer."""

    kind: str  # the name of its `Source`, and the start of its own slots' names
    name: str  # made of signed or restricted fields only, since it ends up in a URL
    slots: tuple[str, ...]  # where its answer, and any chain that comes with it, may be stored
    issuers: tuple[bytes, ...] = ()  # DER, root last, if the answer does not bring its own chain
    simulator_roots: frozenset[str] = frozenset()  # if any, no vendor is ever asked

    @property
    def id(self) -> WantId:
        """Without the issuers, which anyone can encode in many ways."""
        return self.kind, self.name, self.slots


class Hearsay(NamedTuple):
    """What a report says of itself, in hex, before any key can be found to check it."""

    identity: str
    measurement: str
    id_key: str


class Credence(IntEnum):
    """How far the rest of a request bears out a report's hearsay."""

    NONE = 0
    WORKLOAD = 1  # a policy lists the measurement
    MACHINE = 2  # and the chip


@dataclass
class Needs:
    """Filled in during a verification, whatever its verdict. It never affects that verdict."""

    # Every item that hardware under a trusted root depends on; True if it is absent or of no use.
    proven: dict[Want, bool] = field(default_factory=dict)
    # Items asked for by a report that anyone could have made up.
    unproven: dict[Want, Hearsay] = field(default_factory=dict)

    def add(self, want: Want, *, lacking: bool) -> None:
        self.proven[want] = lacking or self.proven.get(want, False)

    @property
    def lacking(self) -> list[Want]:
        return [*self.unproven, *(want for want, lacks in self.proven.items() if lacks)]


class Question(NamedTuple):
    path: str  # below the service's address
    body: bytes = b""  # if any, it is posted
    content_type: str = ""


def _as_it_is(body: bytes, headers: Mapping[str, str]) -> Sequence[bytes]:
    return [body]


@dataclass(frozen=True, kw_only=True)
class Source:
    """How one kind of item is asked for and checked."""

    kind: str
    service: str
    title: str  # for messages
    names: str  # a pattern, since wants also come from files and the database
    limit: int  # on the bytes of an answer
    ask: Callable[[Want], Question]
    # From an HTTP answer to what is stored: any chain that comes with the item, then the item.
    unwrap: Callable[[bytes, Mapping[str, str]], Sequence[bytes]] = _as_it_is
    # What counts for the want once this item is weighed with the stored ones. Raises NotGenuine.
    # Whatever the item in its turn depends on goes to the inquiry's `Needs`.
    check: Callable[[Want, bytes, "Inquiry"], Iterable["Collateral"]]
    # The item as files of an evidence folder.
    files: Callable[[Want, bytes], Mapping[str, bytes]]
    # It checks other items, and so few can exist that even a stranger may ask for them.
    is_chain: bool = False
    cures: str = ""  # a denial that may only mean that the stored item is not the latest
