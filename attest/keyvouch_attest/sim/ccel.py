"""A TDX guest's boot: its event log, and the RTMRs that the log leads to."""

import hashlib
import struct
from typing import NamedTuple

from keyvouch_attest.sim.spec import TdxSpec
from keyvouch_attest.tdx import layout

_LOG_BYTES = 64 << 10
_DIGEST_BYTES = 48
_SEPARATOR, _IPL, _FIRMWARE_BLOB, _BOOT_APPLICATION = 0x4, 0xD, 0x8000000A, 0x80000003


class _Event(NamedTuple):
    rtmr: int
    type: int
    data: bytes


_BOOT = (
    _Event(0, _FIRMWARE_BLOB, b"simulated firmware configuration"),
    _Event(0, _SEPARATOR, bytes(4)),
    _Event(1, _SEPARATOR, bytes(4)),
    _Event(1, _BOOT_APPLICATION, b"simulated kernel"),
    _Event(2, _IPL, b"console=ttyS0 root=/dev/mapper/root ro"),
    _Event(2, _IPL, b"simulated initrd"),
    _Event(3, _IPL, b"simulated workload"),
)


def rtmrs(cpu: TdxSpec) -> dict[str, bytes]:
    registers = dict.fromkeys(layout.RTMRS, bytes(_DIGEST_BYTES))
    for event in _events(cpu):
        name = layout.RTMRS[event.rtmr]
        registers[name] = _hash(registers[name] + _hash(event.data))
    return registers


def log(cpu: TdxSpec) -> bytes:
    events = _events(cpu)
    if cpu.ccel == "mismatched":
        events.append(_Event(1, _BOOT_APPLICATION, b"never measured"))
    # Platform class, version 2.0, 64-bit pointers, one algorithm, no vendor information.
    algorithms = struct.pack(
        "<I4BIHHB", 0, 0, 2, 0, 2, 1, layout.ALGORITHM_SHA384, _DIGEST_BYTES, 0
    )
    header = struct.pack("<II20x", 1, layout.EV_NO_ACTION)
    records = [header + _sized(layout.SPEC_ID_SIGNATURE + algorithms), *map(_record, events)]
    return b"".join(records).ljust(_LOG_BYTES, b"\xff")


def _events(cpu: TdxSpec) -> list[_Event]:
    extra = (_Event(index, _IPL, b"something else") for index in cpu.altered_rtmrs)
    return [*_BOOT, *extra] if cpu.measures_boot else []


def _record(event: _Event) -> bytes:
    head = struct.pack("<IIIH", event.rtmr + 1, event.type, 1, layout.ALGORITHM_SHA384)
    return head + _hash(event.data) + _sized(event.data)


def _sized(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


def _hash(data: bytes) -> bytes:
    return hashlib.sha384(data).digest()
