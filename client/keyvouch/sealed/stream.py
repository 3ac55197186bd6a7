"""Tink's AES256_GCM_HKDF_1MB stream: its geometry, and one segment's encryption."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SEGMENT_BYTES = 1 << 20
TAG_BYTES = 16
HEADER_BYTES = 40  # its own length, the salt and the nonce prefix; part of segment 0
_KEY_BYTES = 32
_PAYLOAD_BYTES = SEGMENT_BYTES - TAG_BYTES
_SHA256 = SHA256()

_spare_buffers: list[memoryview] = []


def plain_start(index: int) -> int:
    return index * _PAYLOAD_BYTES - HEADER_BYTES if index else 0


def sealed_start(index: int) -> int:
    return index * SEGMENT_BYTES if index else HEADER_BYTES


def segment_at(plain_offset: int) -> int:
    return (plain_offset + HEADER_BYTES) // _PAYLOAD_BYTES


def last_segment(plain_size: int) -> int:
    return segment_at(plain_size - 1)


def plain_size(stream_size: int) -> int | None:
    """None for a length that no writer produces, such as one with an empty trailing segment."""
    segments = -(-stream_size // SEGMENT_BYTES)
    size = stream_size - HEADER_BYTES - TAG_BYTES * segments
    return size if size >= 0 and last_segment(size) == segments - 1 else None


@contextmanager
def scratch() -> Iterator[memoryview]:
    """Lend private memory for one segment. Reuse keeps it mapped, and in the CPU's cache."""
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        buffer = memoryview(bytearray(SEGMENT_BYTES))
    try:
        yield buffer
    finally:
        _spare_buffers.append(buffer)


class Cipher:
    """The cipher of one stream, which is a fresh stream unless `header` is given."""

    def __init__(
        self,
        key: bytes,
        associated_data: bytes,
        header: bytes | None = None,
        check_usable: Callable[[], None] = lambda: None,
    ) -> None:
        self.check_usable = check_usable
        self.header = header or bytes([HEADER_BYTES]) + os.urandom(HEADER_BYTES - 1)
        salt, self._prefix = self.header[1 : 1 + _KEY_BYTES], self.header[1 + _KEY_BYTES :]
        self._aead = AESGCM(HKDF(_SHA256, _KEY_BYTES, salt, associated_data).derive(key))

    def encrypt(self, index: int, last: bool, plain: bytes | memoryview) -> bytes:
        return self._aead.encrypt(self._nonce(index, last), plain, None)

    def encrypt_into(
        self, index: int, last: bool, plain: memoryview, buffer: memoryview
    ) -> memoryview:
        sealed = buffer[: len(plain) + TAG_BYTES]
        self._aead.encrypt_into(self._nonce(index, last), plain, None, sealed)
        return sealed

    def decrypt(self, index: int, last: bool, sealed: bytes) -> bytes:
        return self._aead.decrypt(self._nonce(index, last), sealed, None)

    def decrypt_into(self, index: int, last: bool, sealed: memoryview, plain: memoryview) -> None:
        try:
            self._aead.decrypt_into(self._nonce(index, last), sealed, None, plain)
        except InvalidTag:
            plain[:] = bytes(len(plain))  # it was filled before the tag was checked
            raise

    def _nonce(self, index: int, last: bool) -> bytes:
        self.check_usable()
        return self._prefix + index.to_bytes(4) + (b"\x01" if last else b"\x00")
