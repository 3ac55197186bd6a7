"""What a broker does with a collector's evidence."""

from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from keyvouch.collection import collect
from keyvouch_attest.evidence import Trust
from keyvouch_attest.evidence_dir import read_evidence, write_evidence
from keyvouch_attest.intent import device_nonce, report_data
from keyvouch_attest.machine import verify_machine

INTENT = b"a job's intent"


def collect_and_verify(guest, machine):
    """The evidence, once it is shown to fit a folder, be genuine and be bound to the intent."""
    evidence = collect(guest, INTENT)
    with TemporaryDirectory() as folder:
        write_evidence(Path(folder), evidence)
        assert read_evidence([Path(folder)]) == evidence
    verified = verify_machine(evidence, Trust(datetime.now(UTC), machine.roots))
    assert verified.cpu.nonce.ljust(64, b"\0") == report_data(INTENT, evidence.devices)
    assert all(device.nonce == device_nonce(INTENT) for device in verified.devices)
    return evidence, verified
