"""The job's side of a key release."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Self

from keyvouch import collection, settings
from keyvouch.connection import Connection
from keyvouch.gpu.attested import Attestation, Gpus
from keyvouch.grants import Granted, open_grant
from keyvouch.sealed import SealedFiles
from keyvouch.settings import StrPath
from keyvouch_attest import files, hpke, messages, names
from keyvouch_attest.evidence import Machine
from keyvouch_attest.framing import sha256
from keyvouch_proto.v1.broker_pb2 import EvidenceRequest, Grant
from keyvouch_proto.v1.evidence_pb2 import Intent


class Job(SealedFiles):
    """An attested job. It holds its keys until it is closed, and never hands them out."""

    def __init__(self, granted: Granted, attestation: Attestation) -> None:
        self.simulated = granted.entry.decision.simulated
        super().__init__(granted.keys, simulated=self.simulated)
        self.keys = tuple(str(key.id) for key in granted.keys)
        self.log_index = attestation.receipt.index
        self.gpus = Gpus(attestation, self, simulated=self.simulated)
        self._receipt = attestation.receipt

    def __repr__(self) -> str:
        return f"Job(keys={self.keys}, simulated={self.simulated})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the keys, close open files, and end the channels to the GPUs."""
        super().close()
        self.gpus.close()

    def save_receipt(self, path: StrPath) -> None:
        """Keep the proof that this release was logged, for `keyvouch audit verify --receipt`."""
        files.write_atomically(Path(path), self._receipt.SerializeToString())


def attest(
    keys: Sequence[str],
    *,
    label: str = "",
    profile: StrPath | None = None,
    simulator: Machine | StrPath | None = None,
    timeout: float = 120,
) -> Job:
    """Prove this machine to the broker, and receive all of `keys` or none.

    `label` names the job in the log. `Denied` lists every failed rule. A broker that is
    unreachable or busy is tried again for `timeout` seconds, and then `RetryLater` is raised.
    """
    wanted = names.check_key_names(list(dict.fromkeys([keys] if isinstance(keys, str) else keys)))
    machine = collection.find_machine(simulator)
    # Closed at once: gRPC's threads and sockets do not survive the forks of a training job.
    with closing(Connection(settings.load_profile(profile))) as connection:
        home = Path(profile or os.environ[settings.PROFILE]).absolute().parent
        return connection.retrying(
            lambda: _exchange(connection, machine, wanted, label, home), timeout
        )


def _exchange(
    connection: Connection, machine: Machine, keys: Sequence[str], label: str, home: Path
) -> Job:
    challenge, _ = connection.challenge()
    recipient = hpke.Recipient.generate()
    ask = Intent.Ask(broker=connection.signing_key, challenge=challenge, keys=keys)
    intent = Intent(recipient=recipient.public_key, job=label, asks=[ask]).SerializeToString()
    collected = collection.collect(machine, intent)
    evidence = messages.encode_evidence(collected)
    grant = connection.call("ReleaseKeys", EvidenceRequest(intent=intent, evidence=evidence), Grant)
    granted = open_grant(
        grant,
        broker=connection.log_key,
        request_hash=sha256(intent),
        names=keys,
        recipient=recipient,
    )
    machine.admit_work()
    return Job(granted, Attestation(machine, intent, collected.devices, grant.receipt, home))
