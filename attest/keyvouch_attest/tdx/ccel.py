"""The firmware's event log (CCEL), replayed. Only the digests in it are authenticated."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keyvouch_attest.pki.cache import Cache
from keyvouch_attest.pki.refusals import parsing, refusal
from keyvouch_attest.tdx import layout
from keyvouch_attest.tdx.quote import Quote

_FIRST_EVENT = struct.Struct("<II20sI")  # register, type, digest, size
_SPEC_ID = struct.Struct("<16s8sI")  # signature, versions, number of algorithms
_ALGORITHM = struct.Struct("<HH")
_EVENT = struct.Struct("<III")  # register, type, number of digests
_ID, _SIZE = struct.Struct("<H"), struct.Struct("<I")
_MOST_ALGORITHMS = 8
_DIGEST_BYTES = 48
_MOST_REMEMBERED_BYTES = 64 << 10
_REGISTERS = slice(layout.BODY_FIELDS["rtmr0"].start, layout.BODY_FIELDS["rtmr3"].stop)
# A running guest extends the other two without logging it.
_BOOT_REGISTERS = layout.RTMRS[:2]


class Replay(NamedTuple):
    events: int
    unexplained: tuple[str, ...]  # registers to which the log does not lead


_replays: Cache[tuple[slice, bytes, Replay]] = Cache(1024)


def replay(log: bytes, quote: Quote) -> Replay:
    signed = quote.body[_REGISTERS]
    if known := _replays.get(signed):
        read, content, result = known
        if log[read] == content:
            return result
    with parsing("tdx.ccel_format", "the event log"):
        events, end = _events(log)
    result = _compare(events, quote)
    if end <= _MOST_REMEMBERED_BYTES:
        read = slice(end + _EVENT.size)  # the rest of the fill is never looked at
        _replays.put(signed, signed, (read, log[read], result))
    return result


def _compare(events: Sequence[tuple[int, bytes]], quote: Quote) -> Replay:
    registers = [bytes(_DIGEST_BYTES)] * len(layout.RTMRS)
    for index, digest in events:
        if 1 <= index <= len(registers):  # index 0 stands for mr_td
            registers[index - 1] = hashlib.sha384(registers[index - 1] + digest).digest()
    replayed = zip(layout.RTMRS, registers, strict=True)
    unexplained = tuple(name for name, value in replayed if value != quote.field(name))
    if wrong := [name for name in unexplained if name in _BOOT_REGISTERS]:
        message = f"the event log does not replay to {' and '.join(wrong)}"
        raise refusal("tdx.ccel_mismatch", message)
    return Replay(len(events), unexplained)


def _events(log: bytes) -> tuple[list[tuple[int, bytes]], int]:
    """Each event's register and digest, and where the last one ends."""
    events = []
    sizes, place = _header(log)
    while not _is_fill(log[place : place + _EVENT.size]):
        index, kind, count = _EVENT.unpack_from(log, place)
        if count > len(sizes):
            raise ValueError("too many digests")
        place += _EVENT.size
        digests = {}
        for _ in range(count):
            (algorithm,) = _ID.unpack_from(log, place)
            start = place + _ID.size
            place = start + sizes[algorithm]
            digests[algorithm] = log[start:place]
        place += _SIZE.size + _SIZE.unpack_from(log, place)[0]
        if place > len(log):
            raise ValueError("an event that is cut short")
        if kind != layout.EV_NO_ACTION:
            events.append((index, digests[layout.ALGORITHM_SHA384]))
    return events, place


def _header(log: bytes) -> tuple[Mapping[int, int], int]:
    """Each algorithm's digest size, and where the second event starts."""
    _, kind, _, size = _FIRST_EVENT.unpack_from(log)
    signature, _, count = _SPEC_ID.unpack_from(log, _FIRST_EVENT.size)
    start, end = _FIRST_EVENT.size + _SPEC_ID.size, _FIRST_EVENT.size + size
    table_end = start + count * _ALGORITHM.size
    if (kind, signature) != (layout.EV_NO_ACTION, layout.SPEC_ID_SIGNATURE):
        raise ValueError("no Spec ID event")
    if count > _MOST_ALGORITHMS or not table_end <= end <= len(log):
        raise ValueError("a garbled Spec ID event")
    sizes = dict(_ALGORITHM.iter_unpack(log[start:table_end]))
    if sizes.get(layout.ALGORITHM_SHA384) != _DIGEST_BYTES:
        raise ValueError("no SHA-384")
    return sizes, end


def _is_fill(head: bytes) -> bool:
    return not head.strip(b"\xff") or not head.strip(b"\0")
