"""The objects that an entry commits to."""

from collections.abc import Iterable

from google.protobuf.message import Message

from keyvouch_attest.evidence import Evidence, Part, Verified
from keyvouch_attest.framing import sha256
from keyvouch_attest.machine import VerifiedMachine
from keyvouch_attest.state import KeyRecord
from keyvouch_proto.v1.log_pb2 import EvidenceRecord, Outcome, PartContext


class Objects(dict[bytes, bytes]):
    """Bodies by hash."""

    def __init__(self) -> None:
        self._hashes: dict[bytes, bytes] = {}  # devices share their largest attachments

    def add(self, body: bytes) -> bytes:
        if body not in self._hashes:
            self[self._hashes.setdefault(body, sha256(body))] = body
        return self._hashes[body]

    def add_message(self, message: Message) -> bytes:
        return self.add(message.SerializeToString(deterministic=True))

    def add_evidence(self, intent: bytes, evidence: Evidence, machine: VerifiedMachine) -> bytes:
        parts = zip((evidence.cpu, *evidence.devices), machine.parts, strict=True)
        cpu, *devices = (self._part(part, verified) for part, verified in parts)
        return self.add_message(EvidenceRecord(intent=intent, cpu=cpu, devices=devices))

    def _part(self, part: Part, verified: Verified) -> EvidenceRecord.Part:
        context = PartContext()
        for name, body in part.attachments.items():
            context.attachments.add(name=name, body=self.add(body))
        for item in verified.collateral:
            context.collateral.add(name=item.slot, body=self.add(item.body))
        return EvidenceRecord.Part(
            kind=part.kind, report=part.report, context=self.add_message(context)
        )


def outcome_keys(keys: Iterable[KeyRecord], *, given: bool) -> list[Outcome.Key]:
    return [
        Outcome.Key(
            name=key.name,
            owner=key.owner,
            versions=key.versions if given else (),
            policy_version=key.policy_version,
            test=key.test,
        )
        for key in keys
    ]
