"""Packs: the objects that one bundle of entries reaches, as `kind, length, bytes` repeated."""

import sqlite3
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import BinaryIO

from keyvouch.audit.folder import OWN_OBJECTS, SHARED_OBJECTS, Folder
from keyvouch_attest.errors import VerificationError
from keyvouch_attest.tlog.objects import OBJECT_BYTES, SHARED_KINDS, Kind, Need, Reference, walk
from keyvouch_attest.tlog.tiles import Tile
from keyvouch_proto.v1 import log_pb2

_HEADER = struct.Struct(">BI")


class Stored:
    """The shared objects of earlier packs. Past a bound, their names move to a temporary file."""

    IN_MEMORY = 300_000

    def __init__(self) -> None:
        self._recent: set[Reference] = set()
        self._spilled = False
        self._database = sqlite3.connect("")
        self._database.execute(
            "CREATE TABLE o (kind, name, PRIMARY KEY (name, kind)) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._database.close()

    def __contains__(self, reference: object) -> bool:
        if reference in self._recent:
            return True
        query = "SELECT 1 FROM o WHERE kind = ? AND name = ?"
        return (
            self._spilled
            and isinstance(reference, tuple)
            and self._database.execute(query, reference).fetchone() is not None
        )

    def update(self, references: Iterable[Reference]) -> None:
        self._recent.update(references)
        if len(self._recent) > self.IN_MEMORY:
            with self._database:
                self._database.executemany("INSERT OR IGNORE INTO o VALUES (?, ?)", self._recent)
            self._recent.clear()
            self._spilled = True


class Packs:
    """The two packs of one bundle. A pack that would be empty has no file."""

    def __init__(self, folder: Folder, bundle: Tile) -> None:
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self.own = f"{OWN_OBJECTS}/{bundle.position}"
        self.shared = f"{SHARED_OBJECTS}/{bundle.position}"

    def place(self, need: Need) -> str:
        return self.shared if need.kind in SHARED_KINDS else self.own

    def check(self, entries: dict[int, log_pb2.Entry], stored: Stored) -> int:
        """Check that they hold just what the entries add to `stored`, and count those objects."""
        with ExitStack() as stack:
            self._files = {
                name: stack.enter_context(self._folder.open(name)) for name in self.present()
            }
            needs = [need for need, _ in walk(entries, stored, self)]
            for name, file in self._files.items():
                if not file.tell() or file.read(1):
                    raise VerificationError(f"{name}: it holds more than its entries commit to")
        _note_shared(needs, stored)
        return len(needs)

    def read(self, needs: Sequence[Need]) -> Iterator[bytes]:
        for need in needs:
            name = self.place(need)
            record = _read_record(self._files[name]) if name in self._files else None
            if record is None:
                raise VerificationError(f"{name}: {need} is missing or cut short")
            if record[0] != need.kind:
                raise VerificationError(f"{name}: {need} was changed or removed")
            yield record[1]

    def write(self, objects: Iterable[tuple[Need, bytes]], stored: Stored) -> None:
        for name in self.present():
            self._folder.remove(name)
        needs, files = [], {}
        with ExitStack() as stack:
            for need, body in objects:
                if (name := self.place(need)) not in files:
                    files[name] = stack.enter_context(self._folder.writer(name))
                files[name].writelines((_HEADER.pack(need.kind, len(body)), body))
                needs.append(need)
        _note_shared(needs, stored)

    def present(self) -> list[str]:
        return [name for name in (self.own, self.shared) if self._folder.has(name)]


def scan(folder: Folder, name: str) -> Iterator[tuple[Kind, int, bytes]]:
    """The kind, offset and bytes of each object in a pack. Nothing vouches for them."""
    with folder.open(name) as file:
        end = 0
        while record := _read_record(file):
            kind, body = record
            if not min(Kind) <= kind <= max(Kind):
                break
            end = file.tell()
            yield Kind(kind), end - len(body), body
        if end != file.tell():
            raise VerificationError(f"{name}: it is garbled")


def _read_record(file: BinaryIO) -> tuple[int, bytes] | None:
    if len(header := file.read(_HEADER.size)) < _HEADER.size:
        return None
    kind, length = _HEADER.unpack(header)
    if length > OBJECT_BYTES or len(body := file.read(length)) < length:
        return None
    return kind, body


def _note_shared(needs: list[Need], stored: Stored) -> None:
    stored.update((need.kind, need.name) for need in needs if need.kind in SHARED_KINDS)
