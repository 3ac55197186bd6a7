"""Nameless memory in which forked children, such as DataLoader workers, find the newest term."""

import mmap
import struct

from keyvouch.lease.term import Term
from keyvouch_attest import limits
from keyvouch_attest.framing import sha256

_HEADER = struct.Struct("=Q32s")  # the length and hash of what follows
_BYTES = 16 * limits.REQUEST_BYTES  # only the pages that are written take any room


class Board:
    """It has no lock, which a dying process could leave held. The hash exposes a torn read."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _BYTES)
        self._seen = bytes(_HEADER.size)

    def post(self, term: Term) -> None:
        data = term.to_bytes()
        header = _HEADER.pack(len(data), sha256(data))
        earlier, _ = _HEADER.unpack_from(self._memory)
        posting = header + data.ljust(earlier, b"\0")
        self._memory[: len(posting)] = posting

    def news(self) -> Term | None:
        """The term, if it is whole and this process has not read it before."""
        header = self._memory[: _HEADER.size]
        if header == self._seen:
            return None
        length, expected = _HEADER.unpack(header)
        data = self._memory[_HEADER.size : _HEADER.size + length]
        if sha256(data) != expected:
            return None
        term, self._seen = Term.from_bytes(data), header
        return term
