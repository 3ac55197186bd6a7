"""The key exchange, which the attested device key signs.

The job sends a fresh HPKE key. The device sends a fresh secret under it, with a fresh
encapsulation, and signs both messages.
"""

import secrets
import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from keyvouch.gpu import cipher
from keyvouch.gpu.errors import ChannelTampered, GpuNotAttested
from keyvouch.gpu.ring import Direction
from keyvouch_attest import hpke
from keyvouch_attest.framing import digest, frame
from keyvouch_attest.pki.der import verifies

_HELLO = struct.Struct(f"<Q{hpke.PUBLIC_KEY_BYTES}s")  # the ratchet's limit, and the job's key
_WRAPPED_BYTES = 1088 + 32 + cipher.KEY_BYTES + cipher.TAG_BYTES  # ML-KEM, X25519, the secret
_CONTEXT = frame("gpu channel secret")


@dataclass(frozen=True)
class Keys:
    secret: bytes = field(repr=False)
    transcript: bytes = field(repr=False)
    ratchet_bytes: int

    def cipher(self, lane: int, direction: Direction) -> cipher.Cipher:
        context = digest("gpu transcript", self.transcript)
        key = cipher.expand(self.secret, "gpu lane key", context, lane, direction)
        return cipher.Cipher(key, self.ratchet_bytes)


class Offer:
    """The job's half."""

    def __init__(self, device_key: bytes) -> None:
        self._device_key, self._recipient = device_key, hpke.Recipient.generate()
        self._ratchet_bytes = cipher.RATCHET_BYTES
        self.hello = _HELLO.pack(self._ratchet_bytes, self._recipient.public_key)

    def finish(self, reply: bytes) -> Keys:
        wrapped, signature = reply[:_WRAPPED_BYTES], reply[_WRAPPED_BYTES:]
        transcript = _transcript(self._device_key, self.hello, wrapped)
        if not verifies(self._device_key, signature, transcript):
            raise GpuNotAttested("the key exchange is not signed by the GPU that was attested")
        secret = self._recipient.unwrap(wrapped, context=_CONTEXT)
        return Keys(secret, transcript, self._ratchet_bytes)


def answer(hello: bytes, device_key: bytes, sign: Callable[[bytes], bytes]) -> tuple[bytes, Keys]:
    """The device's half: its reply, and the keys."""
    if len(hello) != _HELLO.size:
        raise ChannelTampered("the key exchange is garbled")
    ratchet_bytes, recipient = _HELLO.unpack(hello)
    secret = secrets.token_bytes(cipher.KEY_BYTES)
    wrapped = hpke.wrap(secret, to=recipient, context=_CONTEXT)
    transcript = _transcript(device_key, hello, wrapped)
    return wrapped + sign(transcript), Keys(secret, transcript, ratchet_bytes)


def _transcript(device_key: bytes, hello: bytes, wrapped: bytes) -> bytes:
    # The same key signs SPDM reports. Those begin with a version, and a frame with a zero byte.
    return frame("gpu key exchange", device_key, hello, wrapped)
