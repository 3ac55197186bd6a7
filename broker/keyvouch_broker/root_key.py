"""The root key. Without it, a copy of the database gives no secret and admits no change."""

import hmac
import secrets
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from keyvouch_attest import files
from keyvouch_attest.errors import InputError, VerificationError
from keyvouch_attest.framing import frame

_KEY_BYTES = 32
_NONCE_BYTES = 12


class RootKey:
    def __init__(self, secret: bytes) -> None:
        self._cipher = AESGCM(hmac.digest(secret, frame("root wrap key"), "sha256"))
        self._mac_key = hmac.digest(secret, frame("root mac key"), "sha256")

    @classmethod
    def create(cls, path: Path) -> Self:
        secret = secrets.token_bytes(_KEY_BYTES)
        files.write_atomically(path, secret, mode=files.PRIVATE, replace=False)
        return cls(secret)

    @classmethod
    def load(cls, path: Path) -> Self:
        secret = files.read_limited(path, _KEY_BYTES, "root key")
        files.check_private(path, "root key")
        if len(secret) != _KEY_BYTES:
            raise InputError(f"root key {path} is truncated")
        return cls(secret)

    def mac(self, message: bytes) -> bytes:
        return hmac.digest(self._mac_key, message, "sha256")

    def wrap(self, secret: bytes, context: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, secret, context)

    def unwrap(self, wrapped: bytes, context: bytes) -> bytes:
        try:
            return self._cipher.decrypt(wrapped[:_NONCE_BYTES], wrapped[_NONCE_BYTES:], context)
        except (InvalidTag, ValueError):
            message = "a secret in the database is missing, altered or under another root key"
            raise VerificationError(message) from None
