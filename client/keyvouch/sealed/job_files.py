"""A job's view of sealed storage."""

# ruff: noqa: A002 (`id` is the name that users see)

import copy
import io
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO, Literal, NamedTuple, NoReturn, TextIO, overload

from keyvouch.sealed import owner, tree
from keyvouch.sealed.directory import Directory, check_id, file_envelope, parse_id
from keyvouch.sealed.envelope import Envelope, new_envelope
from keyvouch.sealed.header import FileKey, Kind
from keyvouch.sealed.info import Info
from keyvouch.sealed.reader import open_reader
from keyvouch.sealed.source import Plaintext, Source
from keyvouch.sealed.staging import StagedFile
from keyvouch.sealed.tree import Place, StrPath
from keyvouch.sealed.writer import Writer
from keyvouch_attest.errors import InputError, VerificationError
from keyvouch_attest.files import PUBLIC
from keyvouch_attest.keys import Key, KeyId

_READS = ("read", "read1", "readinto", "readinto1", "readline", "readlines", "peek", "seek")


class _Wanted(NamedTuple):
    """What one read accepts."""

    keys: set[tuple[str, str]]  # brokers and names
    id: str | None

    def check(self, envelope: Envelope, name: str) -> None:
        check_id(envelope, self.id, name)
        # Otherwise one party could pass off its own file, a pickle say, as the job's checkpoint.
        if {(key.broker, key.name) for key in envelope.keys} != self.keys:
            found = sorted(key.name for key in envelope.keys)
            raise VerificationError(
                f"{name} is sealed under {', '.join(found)}, and not under exactly "
                f"{', '.join(sorted(key for _, key in self.keys))}: "
                f"if that is who should have made it, pass keys={found}"
            )


class SealedFiles:
    """Reads and writes sealed files under a job's keys, with no plaintext on disk."""

    def __init__(self, keys: Sequence[Key], *, simulated: bool) -> None:
        """`keys` holds every version of every key that the job has."""
        self.__keys: dict[KeyId, Key] | None = {key.id: key for key in keys}
        self.__simulated = simulated
        self.__directories: dict[str, Directory] = {}
        self.__open_files: weakref.WeakSet[io.BufferedReader | Writer] = weakref.WeakSet()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} holds keys, and cannot be pickled or copied")

    def close(self) -> None:
        """Drop the keys. Open readers are closed, and unfinished writes are abandoned."""
        self._drop_keys()

    def _drop_keys(self, why: Exception | None = None) -> None:
        """`why` is what open files raise from then on."""
        self.__keys = None
        self.__directories.clear()
        for file in list(self.__open_files):
            if isinstance(file, Writer):
                file.abandon(str(why or "the job was closed first"))
                continue
            if why:
                vars(file).update(dict.fromkeys(_READS, partial(_refuse, why)))
            file.close()

    def _leased_keys(self) -> dict[KeyId, Key] | None:
        """The keys as they stand now, where they change over time."""
        return None

    @overload
    def open(
        self,
        path: StrPath,
        mode: Literal["rb", "wb"] = "rb",
        *,
        keys: Iterable[str] | None = None,
        id: str | None = None,
    ) -> BinaryIO: ...

    @overload
    def open(
        self,
        path: StrPath,
        mode: Literal["r", "rt", "w", "wt"],
        *,
        keys: Iterable[str] | None = None,
        id: str | None = None,
    ) -> TextIO: ...

    def open(
        self,
        path: StrPath,
        mode: str = "rb",
        *,
        keys: Iterable[str] | None = None,
        id: str | None = None,
    ) -> BinaryIO | TextIO:
        """Open a sealed file as bytes ("rb", "wb") or as UTF-8 text ("r", "w").

        A write goes under all the job's keys, and takes effect when the file is closed. A read
        accepts only a file sealed under exactly all of them, or exactly those named in `keys`.
        `id` pins the id of the file, or of the sealed directory that it is in.
        """
        file: io.BufferedReader | Writer
        if mode in ("rb", "r", "rt"):
            file = open_reader(self.__read(path, self.__wanted(keys, id)))
        elif mode not in ("wb", "w", "wt"):
            raise InputError(f"a sealed file opens with mode rb, wb, r or w, and not {mode!r}")
        elif keys is not None or id is not None:
            raise InputError("keys= and id= are for reading: a job writes under all its keys")
        else:
            file = self.__write(path)
        self.__open_files.add(file)
        encoding = "utf-8-sig" if "r" in mode else "utf-8"
        return file if "b" in mode else io.TextIOWrapper(file, encoding=encoding)

    def sealed_entries(
        self, folder: StrPath, *, keys: Iterable[str] | None = None, id: str | None = None
    ) -> Mapping[str, int | None] | None:
        """What the manifest puts in `folder`: by name, a file's size, or None for a folder.

        Returns None outside a sealed directory. `keys` and `id` are as for `open`.
        """
        return self.__entries(folder, self.__wanted(keys, id))

    def load_safetensors(
        self,
        path: StrPath,
        framework: Literal["np", "pt"] = "np",
        *,
        keys: Iterable[str] | None = None,
        id: str | None = None,
    ) -> dict[str, Any]:
        """Load a safetensors file, a sharded model's index file, or a model's folder.

        Returns NumPy arrays, or PyTorch tensors for "pt". `keys` and `id` are as for `open`.
        """
        from keyvouch import tensors

        model, opener = self._find_model(path, keys, id)
        return tensors.load(model, framework, opener)

    def _find_model(
        self, path: StrPath, keys: Iterable[str] | None, id: str | None
    ) -> tuple[Path, Callable[[Path], io.BufferedReader]]:
        """The file that holds or indexes a model, and how to open its files. GPUs load so too."""
        from keyvouch import tensors

        wanted = self.__wanted(keys, id)
        if Path(path).is_dir():
            path = Path(path, tensors.model_file(self.__names_in(path, wanted), path))
        return Path(path), lambda file: open_reader(self.__read(file, wanted))

    def save_safetensors(
        self, tensors: Mapping[str, Any], path: StrPath, metadata: Mapping[str, str] | None = None
    ) -> None:
        """Seal NumPy arrays and PyTorch tensors as one safetensors file, under all the keys."""
        from keyvouch.tensors import save

        with self.open(path, "wb") as file:
            save(tensors, file, metadata)

    def seal(self, src: StrPath, dst: StrPath, *, overwrite: bool = False) -> Info:
        """Seal a plain file or folder under all the keys. Keep `src` in memory-backed storage."""
        keys = self.__held().values()
        return owner.seal(src, dst, keys=keys, overwrite=overwrite, simulated=self.__simulated)

    def __held(self) -> dict[KeyId, Key]:
        if (leased := self._leased_keys()) is not None:
            return leased
        if self.__keys is None:
            raise InputError("the job is closed and its keys are gone: use it inside its `with`")
        return self.__keys

    def __wanted(self, names: Iterable[str] | None, id: str | None) -> _Wanted:
        keys = {(key.broker, key.name) for key in self.__held()}
        if names is not None:
            given, known = {names} if isinstance(names, str) else set(names), {n for _, n in keys}
            if not given or not given <= known:
                raise InputError(
                    f"keys={sorted(given)} must name some of the job's {sorted(known)}"
                )
            keys = {(broker, name) for broker, name in keys if name in given}
        return _Wanted(keys, parse_id(id))

    def __unlock(self, envelope: Envelope, name: str, wanted: _Wanted) -> FileKey:
        if not envelope.keys:
            raise VerificationError(
                f"{name} is sealed to recipients, which anyone can do: "
                "a job reads only what is sealed under its keys"
            )
        key = envelope.open_with_keys(self.__held(), name)
        wanted.check(envelope, name)
        return key

    def __read(self, file: StrPath, wanted: _Wanted) -> Plaintext:
        path = tree.absolute(file)
        if place := tree.locate(path, self.__directories):
            return self.__directory(place, wanted).open(place.member)
        source = Source(path, os.fspath(file))
        try:
            envelope = file_envelope(source)
            key = self.__unlock(envelope, source.name, wanted)
            return Plaintext(source, envelope.header.raw, key)
        except BaseException:
            source.close()
            raise

    def __directory(self, place: Place, wanted: _Wanted) -> Directory:
        known = self.__directories.get(place.root)
        if known and known.is_current():
            wanted.check(known.envelope, place.root)
            return known
        directory = Directory(place, partial(self.__unlock, wanted=wanted))
        # Swapping whole versions between two reads would mix old files with new ones.
        if known and wanted.id is None and directory.envelope.header != known.envelope.header:
            raise VerificationError(
                f"{place.root} was replaced by another sealing after this job first read it: "
                "to move on to a new one, pin it with id="
            )
        # A job that lists the folder itself would never ask for a file that was deleted.
        directory.check_tree(allow_added=True)
        self.__directories[place.root] = directory
        return directory

    def __names_in(self, folder: StrPath, wanted: _Wanted) -> list[str]:
        sizes = self.__entries(folder, wanted)
        if sizes is None:
            return [path.name for path in Path(folder).iterdir()]
        return [name for name, size in sizes.items() if size is not None]

    def __entries(self, folder: StrPath, wanted: _Wanted) -> Mapping[str, int | None] | None:
        place = tree.locate(tree.absolute(folder), self.__directories)
        if place is None:
            return None
        return MappingProxyType(self.__directory(place, wanted).entries.get(place.member, {}))

    def __write(self, file: StrPath) -> Writer:
        path, name = tree.absolute(file), os.fspath(file)
        keys = self.__held().values()
        tree.check_writable(path, name, self.__directories)
        tree.check_replaceable_by_file(path, name)
        envelope, key = new_envelope(Kind.FILE, keys, simulated=self.__simulated)
        return Writer(StagedFile(Path(path), PUBLIC), envelope.header.raw, key)


def _refuse(why: Exception, *_: object) -> NoReturn:
    raise copy.copy(why)
