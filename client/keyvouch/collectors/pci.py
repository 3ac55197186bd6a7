"""NVIDIA's GPUs on the PCI bus."""

import os
from functools import lru_cache
from pathlib import Path

from keyvouch.collectors.system import System

_DEVICES = "sys/bus/pci/devices"
_NVIDIA_VENDOR, _DISPLAY_CLASS = 0x10DE, 0x03


def gpus(system: System) -> tuple[tuple[str, int], ...]:
    """Each one's address and inode, which is new each time that a device is plugged in."""
    folder = system.root / _DEVICES
    if not folder.exists():
        return ()
    with os.scandir(folder) as entries:
        found = sorted((entry.path, entry.inode()) for entry in entries)
    return tuple(device for device in found if _is_gpu(device))


def _is_gpu(device: tuple[str, int]) -> bool:
    try:
        return _identify(device)
    except FileNotFoundError:  # it is being unplugged
        return False


@lru_cache(maxsize=4096)
def _identify(device: tuple[str, int]) -> bool:
    vendor, kind = (int(Path(device[0], name).read_text(), 16) for name in ("vendor", "class"))
    return vendor == _NVIDIA_VENDOR and kind >> 16 == _DISPLAY_CLASS
