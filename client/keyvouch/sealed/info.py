"""What a sealed file or directory says about itself."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from keyvouch.sealed import directory
from keyvouch.sealed.envelope import Envelope
from keyvouch.sealed.header import VERSION, Kind
from keyvouch.sealed.source import Source
from keyvouch.sealed.tree import StrPath, absolute, locate
from keyvouch_attest.errors import InputError, VerificationError
from keyvouch_attest.keys import KeyId


@dataclass(frozen=True)
class Info:
    id: str  # for a file in a sealed directory, the directory's
    kind: Literal["file", "directory"]
    version: int  # of the format
    keys: tuple[KeyId, ...]  # all are needed
    test_keys: tuple[KeyId, ...]
    recipients: tuple[str, ...]  # fingerprints; any one is enough
    size: int  # of the plaintext
    files: int
    simulated: bool  # written by a job on a simulated machine
    authenticated: bool  # checked with a key

    @classmethod
    def of(cls, envelope: Envelope, file_size: int | None, *, authenticated: bool) -> Self:
        """Describe one file or, with no `file_size`, the directory whose envelope this is."""
        message = envelope.message
        tests = zip(envelope.keys, message.keys, strict=True)
        return cls(
            id=envelope.header.id,
            kind="directory" if file_size is None else "file",
            version=VERSION,
            keys=envelope.keys,
            test_keys=tuple(key for key, entry in tests if entry.test),
            recipients=envelope.recipients,
            size=message.size if file_size is None else file_size,
            files=message.files if file_size is None else 1,
            simulated=message.simulated,
            authenticated=authenticated,
        )


def inspect(src: StrPath) -> Info:
    """Read a header without any key. The result is unauthenticated: storage could have made it."""
    path, name = absolute(src), os.fspath(src)
    place, is_folder = locate(path), Path(path).is_dir()
    if place is None:
        if is_folder:
            raise directory.not_a_sealed_directory(path, name)
        with Source(path, name) as source:
            envelope = directory.file_envelope(source)
            return Info.of(envelope, source.plain_size(envelope.header.raw), authenticated=False)
    with directory.open_manifest(place) as source:
        envelope = directory.manifest_envelope(source)
    if not place.member or path == place.manifest:
        return Info.of(envelope, None, authenticated=False)
    if is_folder:
        raise InputError(f"{name} is part of the sealed directory {place.root}: name that instead")
    with Source(path, name) as source:
        header = source.header()
        if header.kind != Kind.MEMBER or header.body.hex() != envelope.header.id:
            raise VerificationError(f"{name} comes from another sealing than {place.root}")
        return Info.of(envelope, source.plain_size(header.raw), authenticated=False)
