"""Every element type of safetensors 0.8, and what NumPy and PyTorch call it."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_GROUPS_PER_STEP = 1 << 20  # bounds the temporaries of packing and unpacking


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    numpy: str  # in NumPy, or else in ml_dtypes
    torch: str | None

    @functools.cached_property
    def alignment(self) -> int:
        return max(1, self.bits // 8)

    @functools.cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        if hasattr(np, self.numpy):
            return np.dtype(self.numpy).newbyteorder("<")
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, self.numpy)
        return np.dtype(scalar)


_SAME_IN_BOTH = (
    ("BOOL", 8, "bool"),
    ("U8", 8, "uint8"),
    ("I8", 8, "int8"),
    ("F8_E5M2", 8, "float8_e5m2"),
    ("F8_E4M3", 8, "float8_e4m3fn"),
    ("F8_E8M0", 8, "float8_e8m0fnu"),
    ("F8_E4M3FNUZ", 8, "float8_e4m3fnuz"),
    ("F8_E5M2FNUZ", 8, "float8_e5m2fnuz"),
    ("I16", 16, "int16"),
    ("U16", 16, "uint16"),
    ("F16", 16, "float16"),
    ("BF16", 16, "bfloat16"),
    ("I32", 32, "int32"),
    ("U32", 32, "uint32"),
    ("F32", 32, "float32"),
    ("C64", 64, "complex64"),
    ("F64", 64, "float64"),
    ("I64", 64, "int64"),
    ("U64", 64, "uint64"),
)
_ALL = (
    DType("F4", 4, "float4_e2m1fn", "float4_e2m1fn_x2"),
    DType("F6_E2M3", 6, "float6_e2m3fn", None),
    DType("F6_E3M2", 6, "float6_e3m2fn", None),
    *(DType(name, bits, both, both) for name, bits, both in _SAME_IN_BOTH),
)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_NUMPY = {dtype.numpy: dtype for dtype in _ALL}
BY_TORCH = {f"torch.{dtype.torch}": dtype for dtype in _ALL if dtype.torch}


def unpack(packed: Bytes, bits: int) -> Bytes:
    """Give each sub-byte value a byte of its own, as ml_dtypes does."""
    return _regroup(packed, 8, bits)


def pack(values: Bytes, bits: int) -> Bytes:
    return _regroup(values, bits, 8)


def _regroup(source: Bytes, old_bits: int, new_bits: int) -> Bytes:
    """Cut a string of bits, least significant first, into pieces of another width."""
    group_bits = math.lcm(old_bits, new_bits)
    groups = source.reshape(-1, group_bits // old_bits)
    result = np.empty((len(groups), group_bits // new_bits), np.uint8)
    for start in range(0, len(groups), _GROUPS_PER_STEP):
        rows = slice(start, start + _GROUPS_PER_STEP)
        words = np.zeros(len(groups[rows]), np.min_scalar_type((1 << group_bits) - 1))
        for place, column in enumerate(groups[rows].T):
            words |= (column & ((1 << old_bits) - 1)).astype(words.dtype) << (place * old_bits)
        for place, column in enumerate(result[rows].T):
            column[:] = (words >> (place * new_bits)) & ((1 << new_bits) - 1)
    return result.reshape(-1)
