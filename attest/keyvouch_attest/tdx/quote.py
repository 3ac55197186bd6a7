"""A TDX quote, versions 4 and 5, split but not believed."""

import struct
from typing import NamedTuple

from keyvouch_attest.evidence import NotGenuine
from keyvouch_attest.pki.refusals import refusal
from keyvouch_attest.tdx import layout
from keyvouch_attest.tdx.layout import BODY_FIELDS, HEADER, SIGNATURE_DATA, TYPE_AND_SIZE

_MOST_BYTES = 64 << 10
_SIZE_BYTES = 4
_BEFORE_CERTIFICATION = _SIZE_BYTES + 64 + 64 + TYPE_AND_SIZE.size


class Quote(NamedTuple):
    version: int
    body: bytes
    signed: bytes  # the header and the body
    signature: bytes
    attestation_key: bytes
    qe_report: bytes
    qe_signature: bytes
    auth_data: bytes
    chain: bytes  # in PEM

    def field(self, name: str) -> bytes:
        """Empty for a field that this type of body lacks."""
        return self.body[BODY_FIELDS[name]]

    @property
    def attributes(self) -> int:
        return int.from_bytes(self.field("td_attributes"), "little")


def parse_quote(raw: bytes) -> Quote:
    if len(raw) > _MOST_BYTES:
        raise _malformed(f"is over the limit of {_MOST_BYTES:,} bytes")
    try:
        return _parse(raw)
    except struct.error:
        raise _malformed("is cut short", f"{len(raw)} bytes") from None


def _parse(raw: bytes) -> Quote:
    version, start, end = _find_body(raw)
    size, signature, key, outer_type, outer_size, qe_report, qe_signature, auth_size = (
        SIGNATURE_DATA.unpack_from(raw, end)
    )
    _check_certification(outer_type, layout.CERTIFICATION_QE_REPORT)
    auth_start = end + SIGNATURE_DATA.size
    inner_type, inner_size = TYPE_AND_SIZE.unpack_from(raw, auth_start + auth_size)
    _check_certification(inner_type, layout.CERTIFICATION_PCK_CHAIN)
    chain_start = auth_start + auth_size + TYPE_AND_SIZE.size
    last = chain_start + inner_size
    if not last == end + _SIZE_BYTES + size == end + _BEFORE_CERTIFICATION + outer_size:
        raise _malformed("has lengths that disagree")
    if last > len(raw):
        raise _malformed("is cut short", f"{len(raw)} bytes")
    if not raw.endswith(bytes(len(raw) - last)):
        raise _malformed("is followed by something other than zeros")
    auth_data, chain = raw[auth_start : auth_start + auth_size], raw[chain_start:last]
    return Quote(
        version,
        raw[start:end],
        raw[:end],
        signature,
        key,
        qe_report,
        qe_signature,
        auth_data,
        chain,
    )


def _find_body(raw: bytes) -> tuple[int, int, int]:
    version, key_type, tee_type, _, vendor, _ = HEADER.unpack_from(raw)
    if version not in layout.VERSIONS:
        raise refusal("tdx.quote_version", "only quote versions 4 and 5 are known", version)
    if tee_type != layout.TEE_TYPE_TDX:
        raise _malformed("is not from TDX", f"TEE type {tee_type:#x}" if tee_type else "SGX")
    if key_type != layout.KEY_TYPE_P256:
        raise _malformed("names an unknown type of attestation key", key_type)
    if vendor != layout.QE_VENDOR_INTEL:
        raise refusal("tdx.qe_vendor", "the quoting enclave is not Intel's", vendor.hex())
    if version == 4:
        return version, HEADER.size, HEADER.size + layout.BODY_BYTES[layout.BODY_TD10]
    body_type, size = TYPE_AND_SIZE.unpack_from(raw, HEADER.size)
    if body_type not in layout.BODY_BYTES:
        raise refusal("tdx.quote_version", "only body types 2 to 4 are known", body_type)
    if size != layout.BODY_BYTES[body_type]:
        raise _malformed(f"has a body of the wrong size for type {body_type}", f"{size} bytes")
    start = HEADER.size + TYPE_AND_SIZE.size
    return version, start, start + size


def _check_certification(found: int, wanted: int) -> None:
    if found != wanted:
        raise _malformed(f"lacks certification data of type {wanted}", f"type {found}")


def _malformed(problem: str, found: object = "") -> NotGenuine:
    return refusal("tdx.quote_format", f"the quote {problem}", found)
