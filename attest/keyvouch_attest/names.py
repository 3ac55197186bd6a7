"""Names of owners and keys. They are compared as they stand, and never used as paths."""

import re
from collections.abc import Sequence

from keyvouch_attest import limits
from keyvouch_attest.errors import InputError

_NAME = re.compile(rf"[a-z0-9._-]{{1,{limits.NAME_CHARACTERS}}}")
_RULE = f"1 to {limits.NAME_CHARACTERS} characters from a-z 0-9 . _ -, and not only dots"


def check_name(name: str) -> str:
    """Check the name of an owner or auditor."""
    if not _is_name(name):
        raise InputError(f"{name[:300]!r} is not a valid name: use {_RULE}")
    return name


def owner_of(key_name: str) -> str:
    """Check a name of the form owner/key, and return its owner."""
    owner, _, key = key_name.partition("/")
    if not (_is_name(owner) and _is_name(key)):
        raise InputError(f"{key_name[:300]!r} is not a key name: use owner/key, each {_RULE}")
    return owner


def split_version(text: str) -> tuple[str, int | None]:
    """Check owner/key or owner/key@version, and return the name and the version."""
    name, at, digits = text.partition("@")
    owner_of(name)
    if at and not (digits.isdecimal() and len(digits) < 10 and int(digits)):
        raise InputError(f"{text[:300]!r} has no valid version: use a number, as in {name}@1")
    return name, int(digits) if at else None


def check_key_names(key_names: Sequence[str]) -> Sequence[str]:
    """Check the keys of one request."""
    if not 1 <= len(key_names) <= limits.KEYS_PER_REQUEST:
        most = limits.KEYS_PER_REQUEST
        raise InputError(f"a request names from 1 to {most} keys, not {len(key_names)}")
    for name in key_names:
        owner_of(name)
    if len(set(key_names)) != len(key_names):
        raise InputError("a request names one key twice")
    return key_names


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name) and name.strip("."))
