"""Where the collectors look. No setting or environment variable changes it."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from keyvouch_attest.errors import InputError, Reason, RetryLater

_PROGRAM_FOLDERS = ("usr/bin", "usr/local/bin", "bin")
_LIBRARY_FOLDERS = (
    "usr/lib/x86_64-linux-gnu",
    "usr/lib64",
    "usr/lib",
    "usr/local/lib",
    "usr/local/nvidia/lib64",  # where some container runtimes mount the driver
)


@dataclass(frozen=True)
class System:
    """Neither field has a default, so that a stand-in for one cannot meet the real other."""

    root: Path
    azure_metadata: str  # contacted only once the vTPM has shown a confidential VM's report

    def program(self, name: str, remedy: str) -> Path:
        return self._installed(name, _PROGRAM_FOLDERS, remedy)

    def library(self, soname: str, remedy: str) -> ctypes.CDLL:
        """Load by full path, which also settles what the bare name means to other bindings."""
        path = self._installed(soname, _LIBRARY_FOLDERS, remedy)
        try:
            library, by_name = ctypes.CDLL(str(path)), ctypes.CDLL(soname)
        except OSError as error:
            raise InputError(f"cannot load {path}: {error}") from None
        if library._handle != by_name._handle:
            raise InputError(f"this process has already loaded another {soname} than {path}")
        return library

    def _installed(self, name: str, folders: Sequence[str], remedy: str) -> Path:
        places = [self.root / folder for folder in folders]
        for place in places:
            if (place / name).is_file():
                return place / name
        raise InputError(f"{name} is in none of {', '.join(map(str, places))}: {remedy}")


THIS_SYSTEM = System(Path("/"), "http://169.254.169.254")


def needs_root(action: str) -> InputError:
    return InputError(f"no permission to {action}: run as root")


def try_again(rule: str, message: str, found: object = "") -> RetryLater:
    return RetryLater([Reason(rule, message, str(found))])
