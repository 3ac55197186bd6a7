"""What a broker does with a collector's evidence."""

from datetime import UTC, datetime

from keyvouch.collection import collect
from keyvouch_attest.evidence import Trust
from keyvouch_attest.intent import device_nonce, report_data
from keyvouch_attest.machine import verify_machine

INTENT = b"a job's intent"


def collect_and_verify(guest, machine):
    """The evidence, once it is shown to be genuine and bound to the intent."""
    evidence = collect(guest, INTENT)
    verified = verify_machine(evidence, Trust(datetime.now(UTC), machine.roots))
    assert verified.cpu.nonce.ljust(64, b"\0") == report_data(INTENT, evidence.devices)
    assert all(device.nonce == device_nonce(INTENT) for device in verified.devices)
    return evidence, verified
