"""Whether plaintext can be kept in memory alone: swap, memory-backed storage, and room.

`root` is where /proc, /sys and /dev are found.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from keyvouch_attest.errors import InputError

DEFAULT_STORAGE = Path("/dev/shm")  # noqa: S108 (we make a private folder in it)

_ROOT = Path("/")
_CIPHERS = ("CRYPT-PLAIN", "CRYPT-LUKS")  # cryptsetup also makes devices that only authenticate
# By file system: the limit, the usage, and the prefix of the totals in memory.stat.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Room(NamedTuple):
    size: int  # bytes
    limited_by: str


class _Mount(NamedTuple):
    device: str
    source_root: str
    point: str
    kind: str
    options: list[str]


def check_swap(root: Path = _ROOT) -> None:
    """Refuse if the kernel could page plaintext out to where the host can read it."""
    table = root / "proc/swaps"  # absent from a kernel that cannot swap
    for line in table.read_text().splitlines()[1:] if table.exists() else ():
        name = _unescape(line.split()[0])
        if not _is_private(_block_device(root, name)):
            raise InputError(
                f"the swap area {name} is not known to be encrypted, so plaintext could reach "
                "the disk: turn it off with `swapoff -a`, or put it on dm-crypt or zram"
            )


def check_storage(folder: Path, root: Path = _ROOT) -> None:
    """Refuse a folder that is not on tmpfs."""
    number = folder.stat().st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    kind = next((mount.kind for mount in _mounts(root) if mount.device == device), "a disk")
    if kind != "tmpfs":
        raise InputError(f"{folder} is on {kind}, and not in memory: name a folder on tmpfs")


def room(folder: Path, root: Path = _ROOT) -> Room:
    """How much more fits in a folder on tmpfs, and what sets that limit."""
    available = _counters(root / "proc/meminfo")["MemAvailable:"] * 1024
    limits = [Room(available, "the machine's free memory"), *_cgroup_rooms(root)]
    status = os.statvfs(folder)
    if status.f_blocks:  # none are counted on a tmpfs without a size
        limits.append(Room(status.f_bavail * status.f_frsize, f"the size of {folder}"))
    return min(limits)


def check_room(folder: Path, size: int, root: Path = _ROOT) -> None:
    left = room(folder, root)
    if size > left.size:
        raise InputError(
            f"the plaintext needs {size:,} bytes of memory, but {left.limited_by} leaves "
            f"{left.size:,}: make room, or read the files in place with keyvouch.attest().open"
        )


def _block_device(root: Path, swap: str) -> Path | None:
    """The sysfs folder of a swap partition, or of the device under a swap file."""
    path = root / swap.lstrip("/")
    if not path.exists():
        return None
    if swap.startswith("/dev/"):
        return root / "sys/class/block" / path.resolve().name
    number = path.stat().st_dev
    return root / f"sys/dev/block/{os.major(number)}:{os.minor(number)}"


def _is_private(device: Path | None) -> bool:
    if device is None:
        return False
    if device.resolve().name.startswith("zram"):
        return _setting(device / "backing_dev") in ("", "none")
    if _setting(device / "dm/uuid").startswith(_CIPHERS):
        return True
    below = list(device.glob("slaves/*"))
    return bool(below) and all(map(_is_private, below))


def _cgroup_rooms(root: Path) -> Iterator[Room]:
    """Pages on tmpfs count against the writer's cgroup, and against each one above it."""
    groups = [line.split(":", 2) for line in _setting(root / "proc/self/cgroup").splitlines()]
    for mount in _mounts(root):
        if mount.kind != "cgroup2" and not (mount.kind == "cgroup" and "memory" in mount.options):
            continue
        controller = "memory" if mount.kind == "cgroup" else ""
        for _, controllers, group in groups:
            if controller in controllers.split(",") and Path(group).is_relative_to(
                mount.source_root
            ):
                inner = Path(group).relative_to(mount.source_root)
                for level in (inner, *inner.parents):
                    yield from _cgroup_room(root / mount.point.lstrip("/") / level, mount.kind)


def _cgroup_room(folder: Path, kind: str) -> Iterator[Room]:
    limit_file, usage_file, prefix = _CGROUP_FILES[kind]
    limit = _setting(folder / limit_file)
    if limit.isdecimal():
        counters = _counters(folder / "memory.stat")
        cache = sum(counters.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
        left = int(limit) - int(_setting(folder / usage_file) or 0) + cache
        yield Room(max(0, left), f"the cgroup limit in {folder / limit_file}")


def _mounts(root: Path) -> Iterator[_Mount]:
    for line in os.fsdecode((root / "proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        before, _, after = line.partition(" - ")
        device, source_root, point = map(_unescape, before.split(" ")[2:5])
        kind, _, options = after.split(" ", 2)
        yield _Mount(device, source_root, point, kind, options.split(","))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _setting(path).splitlines())}


def _setting(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
