"""Names of owners and keys. They are compared as they stand, and never used as paths."""

import re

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


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name) and name.strip("."))
