"""The JSON header of a safetensors file, which says where each tensor's bytes are."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

from keyvouch.tensors.dtypes import BY_NAME, DType
from keyvouch_attest.errors import InputError

METADATA = "__metadata__"
MOST_JSON_BYTES = 100_000_000  # as in the safetensors package
_LENGTH_BYTES = 8
_MOST_DIMENSIONS = 64  # as in NumPy
_MOST_BITS = 1 << 63


class Entry(NamedTuple):
    start: int  # from the end of the header
    end: int
    name: str
    dtype: DType
    shape: list[int]


def read_layout(file: BinaryIO, name: object) -> list[Entry]:
    """Read the header, leaving `file` just after it. The entries tile the rest, in order."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    try:
        if length > MOST_JSON_BYTES:
            raise ValueError(f"its header would be over the limit of {MOST_JSON_BYTES:,} bytes")
        if _LENGTH_BYTES + length > size:
            raise ValueError("it ends before its header does")
        header = parse_object(file.read(length).decode())
        metadata = header.pop(METADATA, None)
        if metadata is not None and not _is_text_map(metadata):
            raise ValueError("its metadata is not a map of strings")
        entries = sorted(map(_entry, header, header.values()))
        _check_tiling(entries, size - _LENGTH_BYTES - length)
    except ValueError as error:
        raise InputError(f"{name} is not a valid safetensors file: {error}") from None
    return entries


def encode_layout(entries: Iterable[Entry], metadata: Mapping[str, str] | None) -> bytes:
    if metadata is not None and not _is_text_map(metadata):
        raise InputError("safetensors metadata must map strings to strings")
    header: dict[str, object] = {} if metadata is None else {METADATA: dict(metadata)}
    for start, end, name, dtype, shape in entries:
        header[name] = {"dtype": dtype.name, "shape": shape, "data_offsets": (start, end)}
    try:
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("tensor names and metadata must be valid Unicode") from None
    text += b" " * (-len(text) % _LENGTH_BYTES)
    if len(text) > MOST_JSON_BYTES:
        raise InputError(f"the safetensors header is over the limit of {MOST_JSON_BYTES:,} bytes")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def parse_object(text: str) -> dict[str, Any]:
    """Parse a JSON object, raising ValueError. Readers differ on which repeated name counts."""
    try:
        value = json.loads(text, object_pairs_hook=_unique)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError("its JSON is garbled") from None
    if not isinstance(value, dict):
        raise ValueError("its JSON is not an object")
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        names = sorted(name for name, _ in pairs)
        repeated = next(a for a, b in pairwise(names) if a == b)
        raise ValueError(f"it names {repeated[:200]!r} twice")
    return result


def _is_text_map(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(text, str) for pair in value.items() for text in pair
    )


def _entry(name: str, fields: Any) -> Entry:
    try:
        kind, shape, (start, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        dtype = BY_NAME.get(kind)
        numbers = [start, end, *shape]
    except (TypeError, KeyError, ValueError):
        raise _bad(name, "needs a dtype, a shape and two offsets") from None
    if dtype is None:
        raise _bad(name, f"has the unknown dtype {str(kind)[:50]!r}")
    if type(shape) is not list or set(map(type, numbers)) != {int} or min(numbers) < 0:
        raise _bad(name, "has a shape or offsets that are not whole numbers from 0")
    # Dimensions beside a zero count too: frameworks multiply them to find strides.
    if len(shape) > _MOST_DIMENSIONS or math.prod(filter(None, shape)) * dtype.bits >= _MOST_BITS:
        raise _bad(name, "has a shape that is too large")
    if math.prod(shape) * dtype.bits != (end - start) * 8:
        raise _bad(name, "has a shape that does not match its offsets")
    return Entry(start, end, name, dtype, shape)


def _check_tiling(entries: list[Entry], size: int) -> None:
    position = 0
    for entry in entries:
        if entry.start != position:
            raise _bad(
                entry.name, "overlaps another" if entry.start < position else "follows a hole"
            )
        position = entry.end
    if position != size:
        raise ValueError(f"its tensors take {position:,} bytes, but {size:,} follow the header")


def _bad(name: str, problem: str) -> ValueError:
    return ValueError(f"tensor {name[:200]!r} {problem}")
