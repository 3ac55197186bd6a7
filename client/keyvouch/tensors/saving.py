"""Writing arrays and tensors as a safetensors file, without a whole copy of any."""

import functools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from keyvouch.tensors.dtypes import BY_NUMPY, Bytes, DType, pack
from keyvouch.tensors.layout import METADATA, Entry, encode_layout
from keyvouch_attest import limits
from keyvouch_attest.errors import InputError

_PIECE_BYTES = 16 * limits.MIB
_ARRAYS = (np.ndarray, np.generic)


def save(tensors: Mapping[str, Any], file: BinaryIO, metadata: Mapping[str, str] | None) -> None:
    if not isinstance(tensors, Mapping):
        raise InputError(f"expected a dict of tensors by name, not a {type(tensors).__name__}")
    described = [(name, *_describe(name, tensor)) for name, tensor in tensors.items()]
    # Widest first, so that every tensor is aligned although the format allows no padding.
    described.sort(key=lambda each: -each[1].alignment)
    entries, position = [], 0
    for name, dtype, shape in described:
        size, spare_bits = divmod(math.prod(shape) * dtype.bits, 8)
        if spare_bits:
            raise InputError(f"cannot save {name!r}: its {dtype.name} values end inside a byte")
        entries.append(Entry(position, position + size, name, dtype, shape))
        position += size
    file.write(encode_layout(entries, metadata))
    for entry in entries:
        written = sum(file.write(piece.data) for piece in _pieces(tensors[entry.name], entry.dtype))
        if written != entry.end - entry.start:
            raise InputError(f"{entry.name!r} changed its size while it was being saved")


def _describe(name: object, tensor: Any) -> tuple[DType, list[int]]:
    if not isinstance(name, str) or name == METADATA:
        raise InputError(f"{name!r} cannot be the name of a tensor")
    if isinstance(tensor, _ARRAYS):
        if getattr(tensor, "mask", None) is not None:
            raise InputError(f"cannot save {name!r}: safetensors would drop its mask")
        dtype, shape = _numpy_type(tensor.dtype), list(tensor.shape)
    elif "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor):
        from keyvouch.tensors import pytorch

        dtype, shape = pytorch.describe(name, tensor)
    else:
        raise InputError(
            f"cannot save {name!r}: it is a {type(tensor).__name__}, "
            "and not a NumPy array or a PyTorch tensor"
        )
    if dtype is None:
        raise InputError(f"cannot save {name!r}: safetensors has no type for {tensor.dtype}")
    return dtype, shape


@functools.lru_cache
def _numpy_type(dtype: np.dtype[Any]) -> DType | None:
    return BY_NUMPY.get(dtype.name)  # cached, because NumPy takes microseconds to spell a name


def _pieces(tensor: Any, dtype: DType) -> Iterator[Bytes]:
    if isinstance(tensor, _ARRAYS):
        return _array_pieces(np.asarray(tensor), dtype)
    from keyvouch.tensors import pytorch

    return pytorch.pieces(tensor, _PIECE_BYTES)


def _array_pieces(array: NDArray[Any], dtype: DType) -> Iterator[Bytes]:
    if dtype.bits < 8:
        values = array.view(np.uint8)
        flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
        for start in range(0, array.size, _PIECE_BYTES):
            yield pack(flat[start : start + _PIECE_BYTES], dtype.bits)
    else:
        yield from array_pieces(array, dtype.numpy_dtype, _PIECE_BYTES)


def array_pieces(array: NDArray[Any], dtype: np.dtype[Any], most_bytes: int) -> Iterator[Bytes]:
    """The array's bytes in row-major order, copying no more than `most_bytes` at a time."""
    if array.nbytes <= most_bytes or (array.flags.c_contiguous and array.dtype == dtype):
        yield np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
    elif len(array) == 1:
        yield from array_pieces(array[0], dtype, most_bytes)
    else:
        rows = max(1, most_bytes * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from array_pieces(array[start : start + rows], dtype, most_bytes)
