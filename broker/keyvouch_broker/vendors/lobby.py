"""Where the wants of unauthenticated reports wait, so that no stranger can crowd out a machine."""

from collections import OrderedDict
from collections.abc import Iterator

from keyvouch_attest.wants import Credence, Want, WantId

_MOST_SENDERS = 256  # of each credence
_MOST_WANTS = 32  # of each sender

_Line = OrderedDict[WantId, Want]


class Lobby:
    """The most credible go first. Among equals, each sender has one turn in a round."""

    def __init__(self) -> None:
        self._lines: dict[Credence, OrderedDict[str, _Line]] = {
            credence: OrderedDict() for credence in sorted(Credence, reverse=True)
        }

    def enter(self, want: Want, credence: Credence, sender: str) -> None:
        """A want that finds no room comes again with its job's next try."""
        lines = self._lines[credence]
        if sender in lines or len(lines) < _MOST_SENDERS:
            line = lines.setdefault(sender, _Line())
            line[want.id] = want
            if len(line) > _MOST_WANTS:
                line.popitem(last=False)

    def leave(self, want: Want) -> None:
        """Where nothing is fetched, only this makes room."""
        for lines in self._lines.values():
            for sender, line in list(lines.items()):
                if line.pop(want.id, None) and not line:
                    del lines[sender]

    def take(self) -> Want | None:
        for lines in self._lines.values():
            if lines:
                sender, line = lines.popitem(last=False)
                _, want = line.popitem(last=False)
                if line:
                    lines[sender] = line
                return want
        return None

    def __iter__(self) -> Iterator[Want]:
        for lines in self._lines.values():
            for line in lines.values():
                yield from line.values()
