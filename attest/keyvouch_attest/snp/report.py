"""The SEV-SNP attestation report, versions 2 to 5."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from keyvouch_attest.evidence import NotGenuine
from keyvouch_attest.pki.der import verifies_pair
from keyvouch_attest.pki.refusals import refusal
from keyvouch_attest.snp.products import Product

REPORT_BYTES = 1184
# How the simulator starts a report id. Real firmware draws all 32 bytes at random.
SIMULATOR_MARK = b"keyvouch simulator"

_SIGNED_BYTES, _SCALAR_BYTES = 0x2A0, 72
# Version, guest SVN, policy, VMPL, signature algorithm, platform info and key info.
_NUMBERS = struct.Struct("<IIQ32xII8xQI")
_MITIGATIONS = struct.Struct("<QQ")
_PADDING = bytes(REPORT_BYTES - _SIGNED_BYTES - 2 * _SCALAR_BYTES)
_VERSIONS = range(2, 6)
_ECDSA_P384_SHA384 = 1
_POLICY_RESERVED_ONE, _POLICY_MIGRATE_MA, _POLICY_DEBUG = 1 << 17, 1 << 18, 1 << 19
_CHIP_KEY_MASKED = 1 << 1
_SIGNING_KEYS = {0: "vcek", 1: "vlek"}


class Cpuid(NamedTuple):
    family: int
    model: int
    stepping: int


@dataclass(frozen=True, kw_only=True)
class Report:
    version: int
    guest_svn: int
    policy: int
    vmpl: int
    platform_info: int
    report_data: bytes
    measurement: bytes
    host_data: bytes
    id_key_digest: bytes
    author_key_digest: bytes
    chip_id: bytes
    reported_tcb: Mapping[str, int]
    current_tcb: Mapping[str, int]
    committed_tcb: Mapping[str, int]
    launch_tcb: Mapping[str, int]
    current_firmware: str
    committed_firmware: str
    cpuid: Cpuid | None  # from version 3
    launch_mit_vector: int | None  # from version 5
    current_mit_vector: int | None

    @property
    def debug(self) -> bool:
        return bool(self.policy & _POLICY_DEBUG)

    @property
    def migrate_ma(self) -> bool:
        return bool(self.policy & _POLICY_MIGRATE_MA)


def signing_key(raw: bytes) -> str:
    """Check the report's structure, and return which key it says has signed it."""
    if len(raw) != REPORT_BYTES:
        raise _malformed(f"is not {REPORT_BYTES} bytes long", f"{len(raw)} bytes")
    version, _, policy, _, algorithm, _, key_info = _NUMBERS.unpack_from(raw)
    if version not in _VERSIONS:
        raise refusal("snp.report_version", "only report versions 2 to 5 are known", version)
    if algorithm != _ECDSA_P384_SHA384:
        raise _malformed("names an unknown signature algorithm", algorithm)
    if not policy & _POLICY_RESERVED_ONE:
        raise _malformed("has bit 17 of its guest policy clear")
    if not raw.endswith(_PADDING):
        raise _malformed("has data after its signature")
    signer = _SIGNING_KEYS.get(key_info >> 2 & 7)
    if signer is None or key_info & _CHIP_KEY_MASKED:
        raise refusal("snp.report_unsigned", "the report says that no VCEK or VLEK signed it")
    return signer


def says_simulated(raw: bytes) -> bool:
    """Only a reason to ask AMD nothing. Whether a report is a simulator's, its root decides."""
    return raw.startswith(SIMULATOR_MARK, 0x140)


def is_signed_by(raw: bytes, key: bytes) -> bool:
    # Read with their padding, so that padding which is not zero puts them out of range.
    r = _number(raw, _SIGNED_BYTES, _SCALAR_BYTES)
    s = _number(raw, _SIGNED_BYTES + _SCALAR_BYTES, _SCALAR_BYTES)
    return verifies_pair(key, r, s, raw[:_SIGNED_BYTES])


def read_report(raw: bytes, product: Product) -> Report:
    """The layout of a TCB follows the product, which a version 2 report does not name."""

    def tcb(offset: int) -> dict[str, int]:
        return {name: raw[offset + place] for name, place in product.tcb_layout.items()}

    def firmware(offset: int) -> str:
        build, minor, major = raw[offset : offset + 3]
        return f"{major}.{minor}.{build}"

    version, guest_svn, policy, vmpl, _, platform_info, _ = _NUMBERS.unpack_from(raw)
    at_launch, now = _MITIGATIONS.unpack_from(raw, 0x1F8) if version >= 5 else (None, None)
    return Report(
        version=version,
        guest_svn=guest_svn,
        policy=policy,
        vmpl=vmpl,
        platform_info=platform_info,
        report_data=raw[0x050:0x090],
        measurement=raw[0x090:0x0C0],
        host_data=raw[0x0C0:0x0E0],
        id_key_digest=raw[0x0E0:0x110],
        author_key_digest=raw[0x110:0x140],
        chip_id=raw[0x1A0:0x1E0],
        reported_tcb=tcb(0x180),
        current_tcb=tcb(0x038),
        committed_tcb=tcb(0x1E0),
        launch_tcb=tcb(0x1F0),
        current_firmware=firmware(0x1E8),
        committed_firmware=firmware(0x1EC),
        cpuid=Cpuid(*raw[0x188:0x18B]) if version >= 3 else None,
        launch_mit_vector=at_launch,
        current_mit_vector=now,
    )


def _number(raw: bytes, offset: int, size: int) -> int:
    return int.from_bytes(raw[offset : offset + size], "little")


def _malformed(problem: str, found: object = "") -> NotGenuine:
    return refusal("snp.report_format", f"the report {problem}", found)
