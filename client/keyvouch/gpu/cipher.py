"""The key and counter of one direction of one lane. Both ends run the same schedule."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from keyvouch.gpu.errors import ChannelClosed, ChannelTampered
from keyvouch_attest.framing import frame

KEY_BYTES = 32
TAG_BYTES = 16
RATCHET_BYTES = 1 << 32  # a sixteenth of the strictest limit in NVIDIA's driver
FORKED = "this GPU channel belongs to the parent process: take job.gpus[i] again after the fork"
_NONCE_BYTES = 12


def expand(secret: bytes, label: str, *context: bytes | str | int) -> bytes:
    return HKDFExpand(hashes.SHA256(), KEY_BYTES, frame(label, *context)).derive(secret)


class Cipher:
    """The counter never crosses the host, so a buffer out of its place fails its tag.

    One thread uses a cipher at a time, and nobody uses it again after an exception.
    """

    def __init__(self, key: bytes, ratchet_bytes: int) -> None:
        self._key, self._aead = key, AESGCM(key)
        self._ratchet_bytes = ratchet_bytes
        self._counter = self._used = 0
        self._process = os.getpid()

    def seal(self, plain: bytes | memoryview, sealed: memoryview) -> None:
        nonce = self._advance(len(sealed))
        self._aead.encrypt_into(nonce, plain, None, sealed)
        # Last, so that even a child forked in mid-call sends nothing of its own under this nonce.
        if os.getpid() != self._process:
            raise ChannelClosed(FORKED)

    def open(self, sealed: memoryview, plain: memoryview) -> None:
        nonce = self._advance(len(sealed))
        try:
            self._aead.decrypt_into(nonce, sealed, None, plain)
        except InvalidTag:
            plain[:] = bytes(len(plain))  # decryption writes before it checks
            raise ChannelTampered(
                "a bounce buffer failed its tag: the host changed, replayed or moved it"
            ) from None

    def _advance(self, size: int) -> bytes:
        """Spend a nonce before it is used. The counter runs on through every ratchet."""
        self._counter += 1
        if self._used >= self._ratchet_bytes:
            self._key = expand(self._key, "gpu next key")
            self._aead, self._used = AESGCM(self._key), 0
        self._used += size
        return self._counter.to_bytes(_NONCE_BYTES)
