"""Which keys went to a workload that has turned out to be bad."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from keyvouch.audit.folder import Folder
from keyvouch.audit.packs import Packs, scan
from keyvouch.audit.verifier import verify
from keyvouch_attest import wire
from keyvouch_attest.errors import InputError, VerificationError
from keyvouch_attest.framing import sha256
from keyvouch_attest.tlog import tiles
from keyvouch_attest.tlog.checkpoint import LogKey
from keyvouch_attest.tlog.objects import Kind, parse_entries
from keyvouch_proto.v1.log_pb2 import EvidenceRecord, Outcome, PartContext


@dataclass(frozen=True)
class Release:
    index: int
    time: datetime
    keys: tuple[str, ...]  # as name@version
    machine: str
    job: str


def releases_to(
    measurement: str, directory: Path | str, key: LogKey, *, state: Path | None = None
) -> list[Release]:
    """Verify an export, and list the releases whose CPU evidence holds this measurement.

    It is SEV-SNP's launch measurement, or TDX's MRTD or an RTMR. The search is for its bytes, so
    a guest could add itself to the list, but cannot leave itself out.
    """
    digits = "".join(measurement.split()).lower().removeprefix("0x")
    if not re.fullmatch("[0-9a-f]{96}", digits):
        raise InputError("a measurement, MRTD or RTMR has 96 hex digits")
    verify(directory, key, state=state)
    with Folder.locked(Path(directory), writing=False) as folder:
        return list(_Search(folder, bytes.fromhex(digits)).releases(key))


class _Search:
    def __init__(self, folder: Folder, measurement: bytes) -> None:
        self._folder, self._measurement = folder, measurement
        # Shared objects, by hash: a later bundle may name them.
        self._holders: set[bytes] = set()
        self._keys: dict[bytes, tuple[str, ...]] = {}

    def releases(self, key: LogKey) -> Iterator[Release]:
        tree = self._folder.tree(self._folder.read_checkpoint(key))
        for bundle in tiles.bundles(tree.size):
            records = self._matching_records(Packs(self._folder, bundle))
            bodies = self._folder.read_bundle(bundle, tree.hashes(bundle))
            for index, entry in parse_entries(bundle.start, bodies).items():
                decision = entry.decision
                if decision.released and decision.evidence in records:
                    time = datetime.fromtimestamp(entry.time_ms / 1000, UTC)
                    keys = self._keys[decision.outcome]
                    yield Release(index, time, keys, decision.machine, decision.job)

    def _matching_records(self, packs: Packs) -> set[bytes]:
        cpus: dict[bytes, EvidenceRecord.Part] = {}
        contexts: dict[bytes, PartContext] = {}
        for kind, _, body in (
            each for name in packs.present() for each in scan(self._folder, name)
        ):
            if kind is Kind.EVIDENCE_RECORD:
                cpus[sha256(body)] = wire.parse(EvidenceRecord, body, VerificationError).cpu
            elif kind is Kind.PART_CONTEXT:
                contexts[sha256(body)] = wire.parse(PartContext, body, VerificationError)
            elif kind is Kind.OUTCOME:
                keys = wire.parse(Outcome, body, VerificationError).keys
                self._keys[sha256(body)] = tuple(f"{k.name}@{v}" for k in keys for v in k.versions)
            elif self._measurement in body:  # on Azure, the hardware's report is an attachment
                self._holders.add(sha256(body))
        for name, context in contexts.items():
            if any(item.body in self._holders for item in context.attachments):
                self._holders.add(name)
        return {
            name
            for name, cpu in cpus.items()
            if self._measurement in cpu.report or cpu.context in self._holders
        }
