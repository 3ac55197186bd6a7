"""A device's private memory."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from keyvouch.gpu.errors import BadOperand, GpuFull
from keyvouch.tensors.dtypes import Bytes
from keyvouch_attest import limits

_GRAIN = 512  # even an empty array costs this much, so their number is bounded too
_WORTH_KEEPING = limits.MIB


class Allocation:
    """Wiped when the last reference goes, so a free never pulls memory from under a transfer."""

    def __init__(self, block: Bytes, dtype: np.dtype[Any], shape: Sequence[int]) -> None:
        try:
            self.array = np.ndarray(shape, dtype, block)
        except ValueError:  # empty, but its other dimensions overflow
            raise BadOperand(f"no array can have the shape {tuple(shape)}") from None
        self.data = block.data[: self.array.nbytes]


class Memory:
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._lock = threading.RLock()
        self._live: dict[int, Bytes] = {}
        # Wiped blocks by size. Fresh pages cost the kernel as much time as the decryption takes.
        self._spare: defaultdict[int, list[Bytes]] = defaultdict(list)

    def allocate(self, dtype: np.dtype[Any], shape: Sequence[int]) -> Allocation:
        size = max(1, -(-math.prod(shape) * dtype.itemsize // _GRAIN)) * _GRAIN
        with self._lock:
            block = self._block(size)
            allocation = Allocation(block, dtype, shape)
            self.used += size
            self._live[id(block)] = block
        weakref.finalize(allocation, self._release, block)
        return allocation

    def wipe(self) -> None:
        """For a device that is about to end in the middle of some work."""
        with self._lock:
            for block in list(self._live.values()):
                block.fill(0)

    def _block(self, size: int) -> Bytes:
        if size > self.limit - self.used:
            raise GpuFull(
                f"the GPU is full: {size:,} bytes are needed, "
                f"and {self.limit - self.used:,} of {self.limit:,} are free"
            )
        if self._spare.get(size):
            return self._spare[size].pop()
        spare = sum(each * len(blocks) for each, blocks in list(self._spare.items()))
        if size >= _WORTH_KEEPING or size + spare > self.limit - self.used:
            self._spare.clear()  # so that spares never take the process past its limit
        try:
            return np.empty(size, np.uint8)
        except MemoryError:
            raise GpuFull(f"this computer cannot give its mock GPU {size:,} more bytes") from None

    def _release(self, block: Bytes) -> None:
        block.fill(0)
        with self._lock:
            del self._live[id(block)]
            self.used -= len(block)
            if len(block) >= _WORTH_KEEPING:
                self._spare[len(block)].append(block)
