"""The signed envelope of certificates and CRLs, and the two signature schemes that vendors use.

The X.509 parser warns of oddities, so it sees an item only after its signature has verified.
"""

import binascii
import re

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.serialization import load_der_public_key

from keyvouch_attest.pki.cache import Cache

_SHA384 = hashes.SHA384()
_ECDSA = ec.ECDSA(_SHA384)
_PSS = padding.PSS(padding.MGF1(_SHA384), salt_length=48)
_PEM = re.compile(rb"-----BEGIN [A-Z0-9 ]+-----([^-]*)-----END [A-Z0-9 ]+-----")
_MOST_ITEMS = 8

# A loaded key takes 2 kB, sixteen times its encoding. A larger fleet loads its keys on each use.
_keys: Cache[PublicKeyTypes] = Cache(16_384)


@asn1.sequence
class _Envelope:
    content: asn1.TLV
    algorithm: asn1.TLV
    signature: asn1.BitString


class Signed:
    """A certificate or CRL, split but not believed. Garbled bytes raise ValueError."""

    def __init__(self, der: bytes) -> None:
        envelope = asn1.decode_der(_Envelope, der)
        self.der = der
        self.content = asn1.encode_der(envelope.content)
        self.fields = asn1.decode_der(list[asn1.TLV], self.content)
        self._signature = envelope.signature.as_bytes()
        # Neither is covered by the signature, so neither may vary.
        signed_algorithm = next(field for field in self.fields if field.tag_bytes == b"\x30")
        if asn1.encode_der(envelope.algorithm) != asn1.encode_der(signed_algorithm):
            raise ValueError("two signature algorithms")
        if envelope.signature.padding_bits():
            raise ValueError("a signature that is not whole bytes")

    def field(self, index: int) -> bytes:
        return asn1.encode_der(self.fields[index])

    def is_signed_by(self, key: bytes) -> bool:
        return verifies(key, self._signature, self.content)


def split(data: bytes) -> list[bytes]:
    """The DER items in a file of PEM blocks or of DER. Garbled bytes raise ValueError."""
    if blocks := _PEM.findall(data):
        if len(blocks) != data.count(b"-----BEGIN"):
            raise ValueError("an unfinished PEM block")
        items = [binascii.a2b_base64(b"".join(block.split()), strict_mode=True) for block in blocks]
    else:
        as_sequence = b"\x30" + asn1.encode_der(data)[1:]
        items = list(map(asn1.encode_der, asn1.decode_der(list[asn1.TLV], as_sequence)))
    if not 1 <= len(items) <= _MOST_ITEMS:
        raise ValueError("too few or too many items")
    return items


def _load_key(key: bytes) -> PublicKeyTypes:
    return _keys.get(key) or _keys.put(key, key, load_der_public_key(key))


def verifies(key: bytes, signature: bytes, message: bytes) -> bool:
    """Check ECDSA P-384 or RSA-PSS, with SHA-384. The key decides which, never the message."""
    loaded = _load_key(key)
    try:
        if isinstance(loaded, ec.EllipticCurvePublicKey) and loaded.curve.name == "secp384r1":
            loaded.verify(signature, message, _ECDSA)
        elif isinstance(loaded, rsa.RSAPublicKey):
            loaded.verify(signature, message, _PSS, _SHA384)
        else:
            return False
    except InvalidSignature:
        return False
    return True


def verifies_pair(key: bytes, r: int, s: int, message: bytes) -> bool:
    return verifies(key, encode_dss_signature(r, s), message)
