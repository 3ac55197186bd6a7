"""Verifying evidence: a known machine against its bare signatures, new GPUs against NVIDIA's code.

Our side verifies a simulated machine, since no recording has eight GPUs with matching RIMs.
"""

import os
import subprocess
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from bench.measure import Row, medians
from bench.peers import peer_python
from keyvouch_attest.evidence import Evidence, Trust
from keyvouch_attest.machine import verify_machine, verify_parts
from keyvouch_attest.sim import SimulatedMachine
from keyvouch_attest.verifier import clear_caches

WARM_ROUNDS, COLD_ROUNDS = 200, 15
PEER_CASE = Path(__file__).resolve().parents[2] / "shared/evidence/nvidia/h100-550-full"
PEER_ARGUMENTS = (PEER_CASE, "2025-08-21T12:00:00Z", "550.90.07", "96.00.9F.00.01")


def run():
    now = datetime.now(UTC)
    with tempfile.TemporaryDirectory() as folder:
        machine = SimulatedMachine.create(Path(folder, "machine"), gpus=8).at(now)
        trust = Trust(now, machine.roots)
        rows = known_machine(machine, trust)
        if PEER_CASE.exists():
            rows += new_gpus(machine, trust, folder)
    return rows


def received(part, *, ocsp=True):
    """As from a new request: no bytes object is shared, or has been hashed before."""
    files = {
        name: bytes(bytearray(body))
        for name, body in part.attachments.items()
        if ocsp or not name.startswith("ocsp/")
    }
    return replace(part, attachments=files)


def request(machine):
    devices = machine.report_devices(os.urandom(32))
    return Evidence(received(machine.report_cpu(os.urandom(64))), tuple(map(received, devices)))


def known_machine(machine, trust):
    first = verify_machine(request(machine), trust)
    assert not first.unchecked
    assert all(gpu.rims_match for gpu in first.devices)
    store = {item.slot: [item.body] for part in first.parts for item in part.collateral}
    storing = replace(trust, stored=lambda slot: store.get(slot, ()))
    return [
        against_floor(machine, trust, "collateral brought"),
        against_floor(machine, storing, "collateral brought and stored"),
    ]


def against_floor(machine, trust, label):
    requests = iter([request(machine) for _ in range(WARM_ROUNDS)])
    algorithm = ec.ECDSA(hashes.SHA384())
    keys = [ec.generate_private_key(ec.SECP384R1()) for _ in range(9)]
    signed = [(key.public_key(), key.sign(b"message", algorithm)) for key in keys]
    seconds = medians(
        WARM_ROUNDS,
        ours=lambda: verify_machine(next(requests), trust),
        floor=lambda: [key.verify(signature, b"message", algorithm) for key, signature in signed],
    )
    return Row(
        f"Verify SNP + 8 known GPUs, {label}",
        f"{seconds['ours'] * 1e3:.2f} ms",
        f"nine P-384 checks: {seconds['floor'] * 1e3:.2f} ms",
        f"{seconds['ours'] / seconds['floor']:.2f}x the time",
        "at most 1.3x",
    )


def new_gpus(machine, trust, folder):
    gpus = machine.report_devices(os.urandom(32))

    def ours(ocsp):
        clear_caches()
        verified = verify_parts(None, [received(gpu, ocsp=ocsp) for gpu in gpus], trust)
        assert all(gpu.rims_match for gpu in verified.values())

    python = peer_python("nvidia", "nv-local-gpu-verifier==2.7.3")
    command = [python, Path(__file__).with_name("peer_nvidia.py"), *PEER_ARGUMENTS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as peer:

        def theirs():
            print(file=peer.stdin, flush=True)
            assert peer.stdout.readline() == "done\n"

        theirs()  # its imports are not timed
        seconds = medians(
            COLD_ROUNDS, peer=theirs, alike=lambda: ours(False), ocsp=lambda: ours(True)
        )
    return [
        Row(
            f"Verify 8 GPUs, caches empty, {label}",
            f"{seconds[name] * 1e3:.1f} ms",
            f"NVIDIA's verifier, no OCSP: {seconds['peer'] * 1e3:.0f} ms",
            f"{seconds['peer'] / seconds[name]:.1f}x the speed",
            target,
        )
        for name, label, target in (("alike", "RIMs", "10x"), ("ocsp", "RIMs and OCSP", ""))
    ]
