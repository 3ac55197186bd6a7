"""Evidence as folders: one for each part, and one of those for a machine."""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from keyvouch_attest import limits
from keyvouch_attest.errors import InputError
from keyvouch_attest.evidence import Evidence, Part
from keyvouch_attest.files import read_limited, staging_path
from keyvouch_attest.layouts import MOST_ATTACHMENTS, REPORT_BYTES, Layout
from keyvouch_attest.platforms import CpuPlatform, all_platforms, find_platform

_PART_FOLDER = re.compile(r"cpu|device-(\d+)")


def read_part(directory: Path) -> Part:
    """The kind follows from the names of the files. Other files are never opened."""
    if not directory.is_dir():
        problem = "is not a folder" if directory.exists() else "does not exist"
        raise InputError(f"the evidence folder {directory} {problem}")
    layouts = _possible_layouts(directory)
    if not layouts:
        reports = " or ".join(dict.fromkeys(each.layout.report_file for each in all_platforms()))
        raise InputError(f"{directory} is not an evidence folder: it has no {reports}")
    for kind, layout in layouts.items():
        report = _read(directory / layout.report_file, REPORT_BYTES)
        told = any((directory / name).exists() for name in layout.telltales)
        if told or len(report) == layout.telltale_size:
            return Part(kind, report, _read_attachments(directory, layout))
    names = ", ".join(name for layout in layouts.values() for name in layout.telltales)
    raise InputError(f"cannot tell the kind of evidence in {directory}: it has none of {names}")


def read_parts(directories: Iterable[Path]) -> tuple[Part | None, tuple[Part, ...]]:
    """A machine's CPU, if one is given, and its devices in order."""
    folders = [folder for directory in directories for folder in _part_folders(directory)]
    if len(folders) > limits.DEVICES + 1:
        raise InputError(f"a machine may have at most {limits.DEVICES} devices")
    parts = [read_part(folder) for folder in folders]
    cpus = [part for part in parts if isinstance(find_platform(part.kind), CpuPlatform)]
    if len(cpus) > 1:
        raise InputError(f"the folders hold {len(cpus)} CPU reports, but a machine has one")
    return next(iter(cpus), None), tuple(part for part in parts if part not in cpus)


def read_evidence(directories: Iterable[Path]) -> Evidence:
    cpu, devices = read_parts(directories)
    if cpu is None:
        raise InputError("the evidence has no CPU report: add the CPU's folder")
    return Evidence(cpu, devices)


def check_unused(directory: Path) -> None:
    """Older files would be read as part of the evidence."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists, and was left as it is")


def write_part(directory: Path, part: Part) -> None:
    _write_folder(directory, _files(part))


def write_evidence(directory: Path, evidence: Evidence) -> None:
    parts = {f"device-{number}": part for number, part in enumerate(evidence.devices)}
    files = {
        f"{folder}/{name}": body
        for folder, part in {"cpu": evidence.cpu, **parts}.items()
        for name, body in _files(part).items()
    }
    _write_folder(directory, files)


def _possible_layouts(directory: Path) -> dict[str, Layout]:
    layouts = ((each.kind, each.layout) for each in all_platforms())
    return {kind: layout for kind, layout in layouts if (directory / layout.report_file).exists()}


def _part_folders(directory: Path) -> Sequence[Path]:
    if not directory.is_dir() or _possible_layouts(directory):
        return [directory]
    matches = filter(None, (_PART_FOLDER.fullmatch(path.name) for path in directory.iterdir()))
    in_order = sorted(matches, key=lambda match: int(match[1] or -1))
    return [directory / match[0] for match in in_order] or [directory]


def _read_attachments(directory: Path, layout: Layout) -> dict[str, bytes]:
    found = (path for pattern in layout.files for path in directory.glob(pattern))
    names = (path.relative_to(directory).as_posix() for path in found)
    known = ((name, limit) for name in names if (limit := layout.limit(name)))
    files = sorted(islice(known, MOST_ATTACHMENTS + 1))
    if len(files) > MOST_ATTACHMENTS:
        raise InputError(f"{directory} has more than {MOST_ATTACHMENTS} attachments")
    return {name: _read(directory / name, limit) for name, limit in files}


def _read(path: Path, limit: int) -> bytes:
    if not path.is_file():  # opening a pipe would wait for ever
        raise InputError(f"the evidence file {path} is not a regular file")
    return read_limited(path, limit, "the evidence file")


def _files(part: Part) -> dict[str, bytes]:
    platform = find_platform(part.kind)
    if platform is None:
        raise InputError(f"{part.kind[:100]!r} is not a known kind of evidence")
    for name in part.attachments:
        if platform.layout.limit(name) is None:
            raise InputError(f"{name[:100]!r} is not an attachment of {part.kind} evidence")
    return {platform.layout.report_file: part.report, **part.attachments}


def _write_folder(directory: Path, files: Mapping[str, bytes]) -> None:
    """All or nothing."""
    check_unused(directory)
    destination = directory.resolve()
    staging = staging_path(destination)
    try:
        for name, body in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(body)
        staging.replace(destination)
    except OSError as error:
        raise InputError(f"cannot write {directory}: {error.strerror}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
