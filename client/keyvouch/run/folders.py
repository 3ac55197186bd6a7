"""`--open` and `--output`: checked before anything starts, decrypted before, and sealed after."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, permutations
from pathlib import Path
from typing import Self

from keyvouch import sealed
from keyvouch.run import windows
from keyvouch.sealed import tree
from keyvouch.sealed.directory import parse_id, sealed_kind
from keyvouch_attest import names
from keyvouch_attest.errors import InputError, VerificationError
from keyvouch_attest.keys import Key

_FILE_OVERHEAD = os.sysconf("SC_PAGE_SIZE") + 1024  # a page that is partly used, and an inode
_ID = re.compile("(0x)?[0-9a-f]+", re.IGNORECASE)


@dataclass(frozen=True)
class Opening:
    source: Path
    directory: Path
    info: sealed.Info  # not yet authenticated; its id is then pinned, which covers the rest

    @classmethod
    def parse(cls, text: str, keys: Collection[str]) -> Self:
        source, directory = _pair(text, "--open", "SEALED=DIR")
        pin = ""
        if "@" in source and not os.path.lexists(source):
            source, _, pin = source.rpartition("@")
        info = sealed.inspect(source)
        _check_origin(source, info, pin, keys)
        return cls(Path(source).absolute(), windows.settle(Path(directory)), info)

    @property
    def memory(self) -> int:
        return self.info.size + self.info.files * _FILE_OVERHEAD

    def decrypt(self, folder: Path, keys: Collection[Key]) -> None:
        if self.info.kind == "file":
            folder.mkdir(0o700)
            folder /= self.source.name.removesuffix(".sealed").rstrip(".") or self.source.name
        sealed.unseal(self.source, folder, keys=keys, id=self.info.id)


@dataclass(frozen=True)
class Output:
    directory: Path
    target: Path
    replace: bool

    @classmethod
    def parse(cls, text: str, *, replace: bool) -> Self:
        directory, name = _pair(text, "--output", "DIR=SEALED")
        target = Path(tree.absolute(name))
        tree.check_writable(str(target), name)
        if os.path.lexists(target):
            if not replace:
                raise InputError(f"{name} already exists: to replace it, use --force")
            if target.is_symlink() or not target.is_dir() or not _is_replaceable(target):
                raise InputError(f"will not replace {name}: it is not a sealed directory")
        parent = next(each for each in target.parents if each.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
            raise InputError(f"cannot write {name}: {parent} is not a folder that can be written")
        return cls(windows.settle(Path(directory)), target, replace)

    def seal(
        self, folder: Path, keys: Collection[Key], *, simulated: bool, complete: bool
    ) -> Path | None:
        """Where it went. What an unfinished command left never passes for, or replaces, results."""
        if not any(folder.iterdir()) and (not complete or self.target.exists()):
            return None
        target = self.target if complete else next(self._free_names())
        sealed.seal(folder, target, keys=keys, overwrite=self.replace, simulated=simulated)
        return target

    def _free_names(self) -> Iterator[Path]:
        for number in count(1):
            name = Path(f"{self.target}.partial{f'-{number}' if number > 1 else ''}")
            if not os.path.lexists(name):
                yield name


def check_apart(openings: Sequence[Opening], outputs: Sequence[Output], storage: Path) -> None:
    """Each DIR is hidden during the run, so nothing that the run needs may be inside one."""
    opened, written = [each.directory for each in openings], [each.directory for each in outputs]
    targets = [each.target.resolve() for each in outputs]
    for paths in (opened, written, targets):
        if repeated := [path for path in paths if paths.count(path) > 1]:
            raise InputError(f"{repeated[0]} is named twice: give each a folder of its own")
    directories = {*opened, *written}
    for outer, inner in permutations([*directories, *targets], 2):
        if inner.is_relative_to(outer):
            raise InputError(f"{inner} is, or is inside, {outer}: name folders that are apart")
    needed = {each.source.resolve(): "the sealed" for each in openings}
    needed |= {Path.cwd(): "the current folder", storage.resolve(): "the storage"}
    for directory in directories:
        if directory.exists() and not directory.is_dir():
            raise InputError(f"{directory} is a file: DIR must be a folder, or not exist")
        if place := tree.locate(str(directory.parent)):
            raise InputError(f"{directory} is inside the sealed directory {place.root}")
        for path, what in needed.items():
            if path.is_relative_to(directory):
                raise InputError(f"{directory} would hide {what} {path}: name another folder")


def _pair(text: str, option: str, form: str) -> tuple[str, str]:
    parts = text.split("=")
    if len(parts) != 2 or not all(parts):
        raise InputError(f"{option} takes {form}, with exactly one =, and not {text!r}")
    # A shell expands no ~ in the middle of a word.
    return os.path.expanduser(parts[0]), os.path.expanduser(parts[1])  # noqa: PTH111


def _check_origin(source: str, info: sealed.Info, pin: str, keys: Collection[str]) -> None:
    found = {key.name for key in info.keys}
    if not found:
        raise VerificationError(
            f"{source} is sealed to recipients, which anyone can do: "
            "a job reads only what is sealed under its keys"
        )
    if lacking := sorted(found - set(keys)):
        raise InputError(f"{source} needs {', '.join(lacking)}: add --key {lacking[0]}")
    listed = ",".join(sorted(found))
    if _ID.fullmatch(pin):
        if info.id != parse_id(pin):
            raise VerificationError(f"{source} has id {info.id}, not the pinned {pin}")
    elif pin:
        if found != set(names.check_key_names(pin.split(","))):
            raise VerificationError(f"{source} is sealed under {listed}, and not under {pin}")
    # Otherwise one party could pass off its own files as another's, or as the job's.
    elif found != set(keys) and len(set(map(names.owner_of, keys))) > 1:
        raise VerificationError(
            f"{source} is sealed under {listed} alone, and the run has other owners' keys: "
            f"if that is who should have made it, write --open {source}@{listed}=DIR"
        )


def _is_replaceable(folder: Path) -> bool:
    return not any(folder.iterdir()) or bool(sealed_kind(str(folder / tree.MANIFEST_NAME)))
