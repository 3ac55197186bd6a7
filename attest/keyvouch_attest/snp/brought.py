"""Certificates and CRLs as a part brings them: in files, or in the host's certificate table."""

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from uuid import UUID

from keyvouch_attest.pki.refusals import refusal

TABLE_ENTRY = struct.Struct("<16sII")
_MOST_ENTRIES = 16
_FILE_BY_GUID = {
    UUID("63da758d-e664-4564-adc5-f4b93be8accd").bytes: "vcek.der",
    UUID("a8074bc2-a25a-483e-aae6-39c045a0b8a1").bytes: "vlek.der",
    UUID("4ab7b379-bbac-4fe4-a02f-05aef327c782").bytes: "chain.pem",  # the ASK or ASVK
    UUID("c0b406a4-a803-4952-9743-3fb6014cd0ae").bytes: "chain.pem",  # the ARK
    UUID("92f81bc3-5811-4d3d-97ff-d19f88dc67ea").bytes: "crl.der",
}


class Brought(NamedTuple):
    """Files and table entries, each PEM or DER."""

    leaves: list[bytes]
    authorities: list[bytes]
    crls: list[bytes]


def gather(attachments: Mapping[str, bytes], signing_key: str) -> Brought:
    brought = Brought([], [], [])
    places = {"chain.pem": brought.authorities, "crl.der": brought.crls}
    places["vcek.der"] = places["vlek.der"] = brought.leaves
    for name, place in places.items():
        if name in attachments:
            place.append(attachments[name])
    if blob := attachments.get("auxblob.bin"):
        for name, body in _table(blob):
            # A host may list both of its keys, but has room for the chain of only one.
            if name in (f"{signing_key}.der", "chain.pem", "crl.der"):
                places[name].append(body)
    return brought


def _table(blob: bytes) -> Iterator[tuple[str, bytes]]:
    """Each known entry, under the name that it would have as a file."""
    for number in range(min(len(blob) // TABLE_ENTRY.size, _MOST_ENTRIES)):
        guid, offset, size = TABLE_ENTRY.unpack_from(blob, number * TABLE_ENTRY.size)
        if not any(guid):
            return
        if offset + size > len(blob):
            break
        if size and guid in _FILE_BY_GUID:
            yield _FILE_BY_GUID[guid], blob[offset : offset + size]
    raise refusal("snp.certificate_table", "the host's certificate table is garbled or cut short")
