"""Finding the sealed files and directories below a path."""

import os
from collections.abc import Iterator
from pathlib import Path

from keyvouch.sealed import tree
from keyvouch.sealed.directory import sealed_kind
from keyvouch.sealed.header import Kind
from keyvouch.sealed.info import Info, inspect


def find_sealed(path: Path) -> Iterator[tuple[Path, Info]]:
    """What each one's header says, unauthenticated. Links below `path` are not followed."""
    if not path.is_dir() or ((place := tree.locate(tree.absolute(path))) and place.member):
        yield path, inspect(path)
        return
    for name, entry in tree.walk(os.fspath(path)):
        kind = sealed_kind(entry.path) if entry.is_file(follow_symlinks=False) else None
        if kind in (Kind.FILE, Kind.MANIFEST):
            found = path / name if kind == Kind.FILE else (path / name).parent
            yield found, inspect(found)
