"""The one way that keys travel: HPKE with ML-KEM-768 + X25519, HKDF-SHA-256 and AES-256-GCM."""

import secrets
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

from keyvouch_attest.errors import InputError, VerificationError

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_MLKEM_PUBLIC_BYTES = 1184
_MLKEM_SEED_BYTES = 64
PUBLIC_KEY_BYTES = _MLKEM_PUBLIC_BYTES + 32
SEED_BYTES = _MLKEM_SEED_BYTES + 32


def wrap(secret: bytes, *, to: bytes, context: bytes) -> bytes:
    """Encrypt `secret` to a public key. Only the same `context` unwraps it."""
    try:
        recipient = hpke.MLKEM768X25519PublicKey(
            mlkem.MLKEM768PublicKey.from_public_bytes(to[:_MLKEM_PUBLIC_BYTES]),
            x25519.X25519PublicKey.from_public_bytes(to[_MLKEM_PUBLIC_BYTES:]),
        )
        return _SUITE.encrypt(secret, recipient, info=context)
    except ValueError:
        raise InputError("the recipient's HPKE public key is not valid") from None


class Recipient:
    """An HPKE private key."""

    def __init__(self, seed: bytes) -> None:
        lattice = mlkem.MLKEM768PrivateKey.from_seed_bytes(seed[:_MLKEM_SEED_BYTES])
        curve = x25519.X25519PrivateKey.from_private_bytes(seed[_MLKEM_SEED_BYTES:])
        self._key = hpke.MLKEM768X25519PrivateKey(lattice, curve)
        self.public_key = (
            lattice.public_key().public_bytes_raw() + curve.public_key().public_bytes_raw()
        )

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(SEED_BYTES))

    def unwrap(self, wrapped: bytes, *, context: bytes) -> bytes:
        try:
            return _SUITE.decrypt(wrapped, self._key, info=context)
        except (InvalidTag, ValueError):
            raise VerificationError("the wrapped key is altered, or meant for another") from None
