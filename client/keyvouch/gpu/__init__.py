"""The encrypted channel to a mock GPU. NumPy is imported only when a channel is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

from keyvouch.gpu.errors import (
    BadHandle,
    BadOperand,
    ChannelClosed,
    ChannelTampered,
    GpuError,
    GpuFull,
    GpuLost,
    GpuNotAttested,
    GpuStalled,
    NoMockGpu,
)

if TYPE_CHECKING:
    from keyvouch.gpu.client import Gpu, Handle

__all__ = [
    "BadHandle",
    "BadOperand",
    "ChannelClosed",
    "ChannelTampered",
    "Gpu",
    "GpuError",
    "GpuFull",
    "GpuLost",
    "GpuNotAttested",
    "GpuStalled",
    "Handle",
    "NoMockGpu",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.client"), name)
