"""Unambiguous encoding of everything that is hashed, MACed or signed."""

import hashlib


def frame(label: str, *fields: bytes | str | int) -> bytes:
    """Join fields under a label, each behind its 8-byte length, so that no two tuples collide.

    A label names one purpose and fixes the types of its fields.
    """
    encoded = map(_encode, (f"keyvouch/v1/{label}", *fields))
    return b"".join([len(field).to_bytes(8) + field for field in encoded])


def digest(label: str, *fields: bytes | str | int) -> bytes:
    return sha256(frame(label, *fields))


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _encode(field: bytes | str | int) -> bytes:
    if isinstance(field, str):
        return field.encode()
    return field.to_bytes(8) if isinstance(field, int) else field
