"""The files that each kind of evidence consists of, and how large each may be."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

KIB = 1 << 10
MOST_ATTACHMENTS = 32
REPORT_FILE, REPORT_BYTES = "report.bin", 64 * KIB

_IN_FOLDER = re.compile(r"([a-z]+)/(?!\.)[^/\\\0-\x1f]{1,128}\.der")


@dataclass(frozen=True)
class Layout:
    is_cpu: bool
    files: Mapping[str, int]  # attachment names, with their most bytes; "folder/*.der" takes any
    telltales: tuple[str, ...]  # any one of these files tells the kind

    def limit(self, name: str) -> int | None:
        """None for a name that does not belong, which includes any that leaves its folder."""
        if "/" not in name:
            return self.files.get(name)
        match = _IN_FOLDER.fullmatch(name)
        return self.files.get(f"{match[1]}/*.der") if match else None


# In the order that a folder is tried: SNP evidence has a chain.pem too.
LAYOUTS = {
    "snp": Layout(
        is_cpu=True,
        files={
            "vcek.der": 16 * KIB,
            "vlek.der": 16 * KIB,
            "chain.pem": 32 * KIB,
            "crl.der": 256 * KIB,
            "auxblob.bin": 64 * KIB,
        },
        telltales=("vcek.der", "vlek.der", "auxblob.bin"),
    ),
    "nvidia": Layout(
        is_cpu=False,
        files={
            "chain.pem": 32 * KIB,
            "driver-rim.xml": 256 * KIB,
            "vbios-rim.xml": 256 * KIB,
            "ocsp/*.der": 16 * KIB,
        },
        telltales=("chain.pem",),
    ),
}
