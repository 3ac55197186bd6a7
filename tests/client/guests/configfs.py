"""Linux's configfs-tsm. No ordinary folder fills itself, so the paths under `root` do."""

import errno
import os
from dataclasses import dataclass
from pathlib import PosixPath

from keyvouch.collectors.system import System

NO_METADATA = "unused://"  # no client would know where to send this


@dataclass
class _Entry:
    generation: int = 0
    privlevel: int = 0
    inblob: bytes = b""


def _error(number):
    return OSError(number, os.strerror(number))


class Kernel:
    def __init__(self, root, machine, provider="sev_guest"):
        self.machine, self.provider, self.floor = machine, provider, 0
        self.entries, self.failures, self.replaced = {}, {}, {}
        self.other_writer = False
        reports = root / "sys/kernel/config/tsm/report"
        reports.mkdir(parents=True)
        self.system = System(_paths_served_by(self, reports)(root), NO_METADATA)

    def mkdir(self, name):
        self._fail_if_told("mkdir")
        self.entries[name] = _Entry()

    def write(self, entry, name, data):
        if name == "privlevel" and self.provider == "sev_guest":
            if not self.floor <= int(data) <= 3:
                raise _error(errno.EINVAL)
            entry.privlevel = int(data)
        elif name == "inblob":
            entry.inblob = data
        else:
            raise _error(errno.EACCES)
        entry.generation += 1

    def read(self, entry, name):
        self._fail_if_told(name)
        if name == "outblob" and self.other_writer:
            self.write(entry, "inblob", bytes(64))
        texts = {"provider": self.provider, "generation": entry.generation}
        blobs = {"outblob": lambda part: part.report}
        if self.provider == "sev_guest":
            texts["privlevel_floor"] = self.floor
            blobs["auxblob"] = lambda part: part.attachments.get("auxblob.bin", b"")
        if name in texts:
            return f"{texts[name]}\n".encode()
        if name not in blobs:
            raise _error(errno.ENOENT)
        if len(entry.inblob) != 64 or entry.privlevel < self.floor:
            raise _error(errno.EINVAL)
        return self.replaced.get(name, blobs[name](self.machine.report_cpu(entry.inblob)))

    def _fail_if_told(self, step):
        if step in self.failures:
            raise _error(self.failures[step])


def _paths_served_by(kernel, reports):
    class Served(PosixPath):
        def mkdir(self):
            assert self.parent == reports
            kernel.mkdir(self.name)

        def rmdir(self):
            del kernel.entries[self.name]

        def write_bytes(self, data):
            kernel.write(kernel.entries[self.parent.name], self.name, data)

        def read_bytes(self):
            if self.parent.parent != reports:
                return super().read_bytes()
            return kernel.read(kernel.entries[self.parent.name], self.name)

        def read_text(self):
            return self.read_bytes().decode()

    return Served
