"""The files that each kind of evidence consists of, and how large each may be."""

from collections.abc import Mapping
from dataclasses import dataclass

KIB = 1 << 10
MOST_ATTACHMENTS = 32
REPORT_FILE, REPORT_BYTES = "report.bin", 64 * KIB


@dataclass(frozen=True)
class Layout:
    is_cpu: bool
    files: Mapping[str, int]  # attachment names, with their most bytes; "folder/*.der" takes any
    telltales: tuple[str, ...]  # any one of these files tells the kind

    def limit(self, name: str) -> int | None:
        """None for a name that does not belong, which includes any that leaves its folder."""
        folder, slash, file = name.partition("/")
        if not slash:
            return self.files.get(name)
        plain = file.endswith(".der") and file.isprintable() and not {"/", "\\"}.intersection(file)
        hidden_or_long = file.startswith(".") or len(file) > 128
        return self.files.get(f"{folder}/*.der") if plain and not hidden_or_long else None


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
