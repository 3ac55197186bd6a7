"""Holding an export against the checkpoints that this user remembers.

There are two. Every command advances the *seen* one, so it is often ahead of an honest export.
Only `export` and `verify` advance the *audited* one, so an export behind it has lost entries.
"""

from pathlib import Path

from keyvouch import settings
from keyvouch.seen import SeenCheckpoint
from keyvouch_attest.errors import VerificationError
from keyvouch_attest.tlog.checkpoint import Checkpoint, LogKey
from keyvouch_attest.tlog.tiles import SignedTree

AUDITED = "the checkpoint that you last exported or verified"
_SEEN = "the checkpoint that you last saw"


class History:
    def __init__(self, key: LogKey, state: Path | None) -> None:
        self._seen = SeenCheckpoint(key, state)
        self._audited = SeenCheckpoint(key, (state or settings.state_directory()) / "audited")

    def last_seen(self) -> Checkpoint | None:
        with self._seen as seen:
            return seen.checkpoint

    def last_audited(self) -> Checkpoint | None:
        with self._audited as audited:
            return audited.checkpoint

    def compare(
        self, tree: SignedTree, *, archive: bool, remember: Checkpoint | None = None
    ) -> list[str]:
        """Refuse a fork or a rollback, and return what could not be checked.

        `remember` is the tree's checkpoint, once the whole export is known to be good.
        """
        with self._seen as seen, self._audited as audited:
            ahead = []
            for known, what in ((audited.checkpoint, AUDITED), (seen.checkpoint, _SEEN)):
                if known and known.size > tree.size and (archive or what == _SEEN):
                    ahead.append(known)
                elif known:
                    require_extends(tree, known, what, ". If it is an old export, add --archive")
            if remember:
                seen.advance(remember)
                audited.advance(remember)
        return [gap(tree, max(ahead, key=lambda known: known.size), _SEEN)] if ahead else []


def require_extends(tree: SignedTree, earlier: Checkpoint, what: str, advice: str = "") -> None:
    if earlier.size > tree.size:
        raise VerificationError(
            f"the log has {tree.size} entries, but {what} has {earlier.size}: "
            f"it was cut short or rolled back{advice}"
        )
    if not tree.extends(earlier):
        raise VerificationError(
            f"the log was forked: its first {earlier.size} entries are not those of {what}"
        )


def gap(tree: SignedTree, later: Checkpoint, what: str) -> str:
    return (
        f"this export is not the whole log. It has {tree.size} entries, and the log had "
        f"{later.size} at {what}. Export again to check the rest, and that they continue these"
    )
