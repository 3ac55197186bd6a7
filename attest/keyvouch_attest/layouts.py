"""The files that a kind of evidence consists of, and how large each may be."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

KIB = 1 << 10
MOST_ATTACHMENTS = 32
REPORT_FILE, REPORT_BYTES = "report.bin", 64 * KIB

_IN_FOLDER = re.compile(r"([a-z]+)/(?!\.)[^/\\\0-\x1f]{1,128}\.der")


@dataclass(frozen=True)
class Layout:
    files: Mapping[str, int]  # attachment names, with their most bytes; "folder/*.der" takes any
    telltales: tuple[str, ...]  # any one of these files tells the kind
    report_file: str = REPORT_FILE  # holds `Part.report`
    telltale_size: int | None = None  # a report of this size tells the kind too

    def limit(self, name: str) -> int | None:
        """None for a name that does not belong, which includes any that leaves its folder."""
        if "/" not in name:
            return self.files.get(name)
        match = _IN_FOLDER.fullmatch(name)
        return self.files.get(f"{match[1]}/*.der") if match else None
