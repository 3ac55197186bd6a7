"""A GPU's or switch's report: an SPDM 1.1 GET_MEASUREMENTS request and its response."""

import re
import struct
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from keyvouch_attest.evidence import NotGenuine
from keyvouch_attest.pki.refusals import refusal

MOST_BYTES = 8192

_HEAD = struct.Struct("<4s32sx2s2xB3s")
_REQUEST, _RESPONSE = b"\x11\xe0\x01\xff", b"\x11\x60"
_BLOCK_BYTES = 55
# Offsets and values in each block: DMTF format, 51 bytes long, with a value of 48.
_BLOCK_CONSTANTS = ((1, b"\x01"), (2, b"\x33"), (3, b"\x00"), (5, b"\x30"), (6, b"\x00"))
_ENTRY = struct.Struct("<HH")
_DEVICE_NONCE_BYTES, _SCALAR_BYTES, _PDI_BYTES = 32, 48, 8
# These end up in RIM ids, and so in paths and URLs.
_TEXT = re.compile(rb" *([0-9A-Za-z][0-9A-Za-z._-]{0,63})[ \0]*")
_SWITCHES = {b"\xaa": True, b"\x55": False}
_MODES = {b"\0\0": "SPT", b"\1\0": "MPT", b"\2\0": "PPCIE"}


class Field(IntEnum):
    DRIVER_VERSION = 3
    VBIOS_VERSION = 6
    NVDEC0_STATUS = 11
    CHIP_SKU = 15
    PROJECT = 17
    PROJECT_SKU = 18
    FWID = 20
    PROTECTED_PCIE = 21
    SWITCH_PDIS = 22
    GPU_PDIS = 26
    CHIP_NAME = 35
    FEATURE_FLAG = 36


class Report(NamedTuple):
    """Parsed, not believed."""

    nonce: bytes
    record: bytes  # the measurement blocks
    fields: dict[int, bytes]
    signed: bytes
    r: int
    s: int
    trailing_bytes: int

    def measurements(self) -> dict[int, bytes]:
        """By block index, from 1."""
        indexes = self.record[::_BLOCK_BYTES]
        return dict(zip(indexes, _digests(len(indexes)).unpack(self.record), strict=True))

    def text(self, field: Field) -> str:
        if match := _TEXT.fullmatch(self.fields.get(field, b"")):
            return match[1].decode()
        raise self._unreadable(field)

    def gpu_vbios_version(self) -> str:
        value = self.fields.get(Field.VBIOS_VERSION, b"")
        if len(value) != 8:
            raise self._unreadable(Field.VBIOS_VERSION)
        return (value[3::-1] + value[4:5]).hex(".").upper()

    def protected_pcie(self) -> bool | None:
        value = self.fields.get(Field.PROTECTED_PCIE)
        if value is not None and value not in _SWITCHES:
            raise self._unreadable(Field.PROTECTED_PCIE)
        return None if value is None else _SWITCHES[value]

    def feature_flag(self) -> str | None:
        value = self.fields.get(Field.FEATURE_FLAG)
        if value is not None and value not in _MODES:
            raise self._unreadable(Field.FEATURE_FLAG)
        return None if value is None else _MODES[value]

    def pdis(self, field: Field) -> list[bytes]:
        value = self.fields.get(field, b"")
        return [value[at : at + _PDI_BYTES] for at in range(0, len(value), _PDI_BYTES)]

    def _unreadable(self, field: Field) -> NotGenuine:
        name = f"field {field.value} ({field.name.lower()})"
        if field not in self.fields:
            return _malformed(f"lacks {name}")
        return _malformed(f"has an unknown value in {name}", self.fields[field].hex())


def parse_report(raw: bytes) -> Report:
    if not _HEAD.size <= len(raw) <= MOST_BYTES:
        raise _malformed(f"is not {_HEAD.size} to {MOST_BYTES} bytes long", f"{len(raw)} bytes")
    request, nonce, response, count, record_bytes = _HEAD.unpack_from(raw)
    if request != _REQUEST or response != _RESPONSE:
        raise _malformed("is not an SPDM 1.1 signed measurement", (request + response).hex())
    record_end = _HEAD.size + int.from_bytes(record_bytes, "little")
    opaque_start = record_end + _DEVICE_NONCE_BYTES + 2
    signed_end = opaque_start + int.from_bytes(raw[opaque_start - 2 : opaque_start], "little")
    end = signed_end + 2 * _SCALAR_BYTES
    if end > len(raw):
        raise _malformed("is cut short", f"{len(raw)} bytes of {end}")
    if raw[end:].strip(b"\0"):  # some drivers pad with a zero
        raise _malformed("has data after its signature")
    record = raw[_HEAD.size : record_end]
    _check_record(record, count)
    r, s = raw[signed_end : end - _SCALAR_BYTES], raw[end - _SCALAR_BYTES : end]
    fields, signed = _fields(raw[opaque_start:signed_end]), raw[:signed_end]
    return Report(
        nonce, record, fields, signed, int.from_bytes(r), int.from_bytes(s), len(raw) - end
    )


def _check_record(record: bytes, count: int) -> None:
    for offset, value in _BLOCK_CONSTANTS:
        if len(record) != count * _BLOCK_BYTES or record[offset::_BLOCK_BYTES] != value * count:
            raise _malformed("has measurement blocks that are not SHA-384 digests")
    if len(set(record[::_BLOCK_BYTES])) != count:
        raise _malformed("repeats a measurement index")


@cache
def _digests(count: int) -> struct.Struct:
    return struct.Struct("7x48s" * count)


def _fields(opaque: bytes) -> dict[int, bytes]:
    fields: dict[int, bytes] = {}
    read_entry, entry_bytes = _ENTRY.unpack_from, _ENTRY.size
    offset, last = 0, len(opaque) - entry_bytes
    while offset <= last:
        field, size = read_entry(opaque, offset)
        if field in fields:
            raise _malformed("repeats an opaque field", field)
        start = offset + entry_bytes
        offset = start + size
        fields[field] = opaque[start:offset]
    if offset != len(opaque):
        raise _malformed("has an opaque field that is cut short")
    return fields


def _malformed(problem: str, found: object = "") -> NotGenuine:
    return refusal("nvidia.report_format", f"the report {problem}", found)
