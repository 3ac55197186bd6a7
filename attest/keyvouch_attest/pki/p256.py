"""Intel's signature scheme: ECDSA P-256 with SHA-256."""

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from keyvouch_attest.pki.cache import Cache

# A SubjectPublicKeyInfo, up to the point's x and y.
KEY_PREFIX = bytes.fromhex("3059301306072a8648ce3d020106082a8648ce3d03010703420004")

_CURVE, _ECDSA = ec.SECP256R1(), ec.ECDSA(hashes.SHA256())

_keys: Cache[ec.EllipticCurvePublicKey] = Cache(32_768)


def verifies_raw(key: bytes, signature: bytes, message: bytes) -> bool:
    """`signature` is r and s, in 32 bytes each."""
    pair = encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:]))
    return len(signature) == 64 and verifies(key, pair, message)


def verifies(key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        (_keys.get(key) or _load(key)).verify(signature, message, _ECDSA)
    except (InvalidSignature, ValueError):
        return False
    return True


def _load(key: bytes) -> ec.EllipticCurvePublicKey:
    if not key.startswith(KEY_PREFIX):
        raise ValueError("not a P-256 key")
    point = key[len(KEY_PREFIX) - 1 :]
    return _keys.put(key, key, ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, point))
