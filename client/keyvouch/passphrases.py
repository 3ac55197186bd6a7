"""Passphrases come from a terminal or a file, which may be a pipe such as /dev/fd/3."""

import getpass
import sys
from dataclasses import dataclass
from pathlib import Path

from keyvouch import settings
from keyvouch_attest import files
from keyvouch_attest.errors import InputError
from keyvouch_attest.identity import Identity
from keyvouch_attest.identity_file import Kind, PrivateFile, normal_passphrase
from keyvouch_attest.terminal import printable

_FILE_BYTES = 4096


@dataclass(frozen=True, repr=False)
class Unlocked:
    identity: Identity
    passphrase: str | None


# A pipe can be read only once, and nobody wants to be asked twice.
_unlocked: dict[PrivateFile, Unlocked] = {}


def unlock(path: Path, passphrase: str | None = None) -> Unlocked:
    stored = PrivateFile.read(path, Kind.PRIVATE)
    if not stored.protected:
        return Unlocked(Identity.from_file(stored, None, path), None)
    if passphrase is not None:
        return Unlocked(Identity.from_file(stored, passphrase, path), passphrase)
    if stored not in _unlocked:
        source = settings.passphrase_path()
        advice = f"{path} has a passphrase: name a file that holds it in {settings.PASSPHRASE_FILE}"
        given = _read(source) if source else _ask(f"Passphrase for {path}: ", advice)
        _unlocked[stored] = Unlocked(Identity.from_file(stored, given, path), given)
    return _unlocked[stored]


def choose(source: Path | None) -> str:
    """A new passphrase, from a file or typed twice."""
    if source:
        return _read(source)
    advice = "give the new passphrase with --new-passphrase-file"
    first = _ask("New passphrase: ", advice)
    if normal_passphrase(first) != normal_passphrase(_ask("The same again: ", advice)):
        raise InputError("the two passphrases differ, so nothing was changed")
    return first


def _read(path: Path) -> str:
    # The path is never shown: it may be the passphrase itself, put in the wrong place.
    try:
        data = files.read_limited(path, _FILE_BYTES, "passphrase file")
        if path.is_file():
            files.check_private(path, "passphrase file")
        text = data.decode("utf-8-sig").strip()
    except InputError as error:
        raise InputError(
            str(error).replace(f"passphrase file {path}", "the passphrase file")
        ) from None
    except UnicodeDecodeError:
        raise InputError("the passphrase file is not UTF-8") from None
    if len(text.splitlines()) != 1 or "\0" in text:
        raise InputError("the passphrase file must hold one line of UTF-8 text")
    return text


def _ask(prompt: str, advice: str) -> str:
    if sys.stdin is None or not sys.stdin.isatty():
        raise InputError(f"{advice}, or run this at a terminal")
    try:
        return getpass.getpass(printable(prompt))
    except (EOFError, UnicodeDecodeError):
        raise InputError("no passphrase could be read from the terminal") from None
