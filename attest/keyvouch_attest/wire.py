"""Parsing of protobuf messages that came from someone else."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from keyvouch_attest.errors import InputError, KeyvouchError

M = TypeVar("M", bound=Message)


def parse(kind: type[M], data: bytes, error: type[KeyvouchError] = InputError) -> M:
    """Refuse unknown fields too: a newer sender may mean a restriction that we would skip."""
    name = kind.__name__
    try:
        message = kind.FromString(data)
    except DecodeError:
        raise error(f"the {name} message is garbled") from None
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise error(f"the {name} message has unknown fields: garbled, or from a newer Keyvouch")
    return message
