"""The vTPM's quote, and the PCR values whose digest it signs."""

import struct
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from keyvouch_attest.azure import layout
from keyvouch_attest.evidence import NotGenuine
from keyvouch_attest.framing import sha256
from keyvouch_attest.pki import strict_json
from keyvouch_attest.pki.cache import SHARED, Cache
from keyvouch_attest.pki.refusals import parsing, refusal

_START = layout.TPM_MAGIC + layout.TPM_TYPE_QUOTE
_SIZE, _COUNT, _SELECTION = struct.Struct(">H"), struct.Struct(">I"), struct.Struct(">HB")
_DIGEST_BYTES = 32
_PKCS1, _SHA256 = padding.PKCS1v15(), hashes.SHA256()


class TpmQuote(NamedTuple):
    nonce: bytes
    selections: tuple[tuple[int, bytes], ...]  # each bank's algorithm, with a bitmap of PCRs
    pcr_digest: bytes
    about_pcrs: bytes  # the last two, as signed


_banks: Cache[Mapping[int, bytes]] = Cache(4 * SHARED)


def parse_tpm_quote(raw: bytes) -> TpmQuote:
    if not raw.startswith(_START):
        raise _malformed("is not a bare TPMS_ATTEST of a quote", raw[: len(_START)].hex())
    try:
        _, place = _sized(raw, len(_START))  # the signer's name
        nonce, place = _sized(raw, place)
        start = place + layout.TPM_CLOCK_AND_FIRMWARE_BYTES
        selections, place = _selections(raw, start)
        pcr_digest, place = _sized(raw, place)
    except struct.error:
        raise _malformed("is cut short", f"{len(raw)} bytes") from None
    if place != len(raw) or len(pcr_digest) != _DIGEST_BYTES:
        raise _malformed("does not end with a SHA-256 digest")
    if len(nonce) > layout.TPM_MOST_NONCE_BYTES:
        raise _malformed(f"has a nonce of over {layout.TPM_MOST_NONCE_BYTES} bytes", len(nonce))
    return TpmQuote(nonce, selections, pcr_digest, raw[start:])


def check_signature(raw: bytes, signature: bytes, key: rsa.RSAPublicKey) -> None:
    """The signature is bare, or in the TPM's own wrapper."""
    size = (key.key_size + 7) // 8
    if len(signature) != size:
        signature = signature.removeprefix(layout.TPM_RSASSA_SHA256 + _SIZE.pack(size))
    try:
        key.verify(signature, raw, _PKCS1, _SHA256)
    except InvalidSignature:
        message = "the TPM quote is not signed by the key that the paravisor names"
        raise refusal("azure.tpm_signature", message) from None


def quoted_pcrs(quote: TpmQuote, file: bytes) -> Mapping[int, bytes]:
    """The SHA-256 PCRs that the quote selects. Nothing signs any others in the file."""
    key = sha256(file) + quote.about_pcrs
    if known := _banks.get(key):
        return known
    with parsing("azure.pcrs_format", layout.PCRS_FILE):
        values = list(_selected(quote, strict_json.loads(file)))
    if sha256(b"".join([value for _, _, value in values])) != quote.pcr_digest:
        raise refusal("azure.pcr_digest", "the PCR values are not those that the TPM signed")
    pcrs = {index: value for bank, index, value in values if bank == "sha256"}
    return _banks.put(key, quote.pcr_digest, MappingProxyType(pcrs))


def _selected(
    quote: TpmQuote, banks: Mapping[str, Mapping[str, str]]
) -> Iterator[tuple[str, int, bytes]]:
    for algorithm, bitmap in quote.selections:
        bank, size = layout.TPM_BANKS[algorithm]
        for index in range(8 * len(bitmap)):
            if bitmap[index // 8] >> index % 8 & 1:
                text = banks.get(bank, {}).get(str(index), "")
                value = bytes.fromhex(text.lower().removeprefix("0x"))
                # Otherwise bytes could move from one PCR to the next under the same digest.
                if len(value) != size:
                    message = f"{layout.PCRS_FILE} lacks {size} bytes for {bank} PCR {index}"
                    raise refusal("azure.pcrs_format", message)
                yield bank, index, value


def _sized(raw: bytes, place: int) -> tuple[bytes, int]:
    start = place + _SIZE.size
    end = start + _SIZE.unpack_from(raw, place)[0]
    return raw[start:end], end


def _selections(raw: bytes, place: int) -> tuple[tuple[tuple[int, bytes], ...], int]:
    (count,) = _COUNT.unpack_from(raw, place)
    if count > len(layout.TPM_BANKS):
        raise _malformed("selects too many PCR banks", count)
    place += _COUNT.size
    selections = []
    for _ in range(count):
        algorithm, size = _SELECTION.unpack_from(raw, place)
        if algorithm not in layout.TPM_BANKS:
            raise _malformed("selects an unknown PCR bank", f"{algorithm:#06x}")
        place += _SELECTION.size + size
        selections.append((algorithm, raw[place - size : place]))
    return tuple(selections), place


def _malformed(problem: str, found: object = "") -> NotGenuine:
    return refusal("azure.tpm_format", f"the TPM quote {problem}", found)
