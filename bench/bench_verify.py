"""Verifying evidence: known machines against their bare signatures, and new ones against peers.

Peers verify recordings. So do we, except where it takes what no recording has: eight GPUs with
matching RIMs, or a stream of new CPUs under the same collateral. Those are simulated.
"""

import json
import os
import statistics
import subprocess
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from bench.measure import Row, medians
from bench.peers import peer_python
from keyvouch_attest.evidence import Evidence, Trust
from keyvouch_attest.evidence_dir import read_part
from keyvouch_attest.machine import verify_machine, verify_parts
from keyvouch_attest.sim import SimulatedMachine
from keyvouch_attest.verifier import clear_caches, verify
from keyvouch_attest.wants import Needs

WARM_ROUNDS, COLD_ROUNDS = 200, 15
BATCHES, BATCH = 8, 10
CASES = Path(__file__).resolve().parents[2] / "shared/evidence"
PEER_CASE = CASES / "nvidia/h100-550-full"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
SIGNATURES = {
    "snp": ["P-384"],
    "tdx": ["P-256", "P-256"],
    "azure-snp": ["P-384", "RSA"],
    "azure-tdx": ["P-256", "P-256", "RSA"],
}
RECORDED = {
    "SNP": "snp/genoa-v5",
    "TDX": "tdx/v4-uptodate",
    "TDX with its event log": "tdx/v4-gcp-ccel",
    "Azure SNP": "azure/snp-genoa-v3",
    "Azure TDX": "azure/tdx-v4-collateral",
    "Azure TDX with its AK certificate": "azure/tdx-v4-collateral",
}
SNP_PEERS = ("snp", "tinfoil==0.15.0", "omne-attest==0.1.0")
# Each peer's recording and environment, and our targets for a known and a new CPU.
CPU_PEERS = {
    "dcap-qvl": ("TDX", ("dcap", "dcap-qvl==0.7.0"), "3x", "1x"),
    "tinfoil": ("SNP", SNP_PEERS, "over 1x", "over 1x"),
    "omne-attest": ("SNP", SNP_PEERS, "over 1x", "over 1x"),
}
PEER_ARGUMENTS = (PEER_CASE, "2025-08-21T12:00:00Z", "550.90.07", "96.00.9F.00.01")


def run():
    now = datetime.now(UTC)
    with tempfile.TemporaryDirectory() as folder:
        machine = SimulatedMachine.create(Path(folder, "machine"), gpus=8).at(now)
        trust = Trust(now, machine.roots)
        rows = known_machine(machine, trust)
        if PEER_CASE.exists():
            rows += new_gpus(machine, trust, folder)
            rows += map(known_cpu, RECORDED)
            for peer in CPU_PEERS:
                rows += against_peer(peer, machine, now)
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
    storing = replace(trust, stored=lambda slot: store.get(slot, ()), needs=Needs())
    return [
        against_floor(machine, trust, "collateral brought"),
        against_floor(machine, storing, "brought and stored, as in a broker"),
    ]


def bare_checks(schemes):
    checks = []
    for scheme in schemes:
        if scheme == "RSA":
            key, how = rsa.generate_private_key(65537, 2048), (padding.PKCS1v15(), hashes.SHA256())
        elif scheme == "P-256":
            key, how = ec.generate_private_key(ec.SECP256R1()), (ec.ECDSA(hashes.SHA256()),)
        else:
            key, how = ec.generate_private_key(ec.SECP384R1()), (ec.ECDSA(hashes.SHA384()),)
        checks.append((key.public_key().verify, (key.sign(b"message", *how), b"message", *how)))
    return lambda: [check(*arguments) for check, arguments in checks]


def against_floor(machine, trust, label):
    requests = iter([request(machine) for _ in range(WARM_ROUNDS)])
    seconds = medians(
        WARM_ROUNDS,
        ours=lambda: verify_machine(next(requests), trust),
        floor=bare_checks(["P-384"] * 9),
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
    with subprocess.Popen(command, cwd=folder, **PIPES) as peer:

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


def recorded(label):
    folder = CASES / RECORDED[label]
    at = datetime.fromisoformat(json.loads((folder / "case.json").read_text())["at"])
    part, certified = read_part(folder), "AK certificate" in label
    files = {name: b for name, b in part.attachments.items() if certified or "ak-" not in name}
    return replace(part, attachments=files), Trust(at)


def verifying(parts, trust):
    parts = iter([received(part) for part in parts])

    def work():
        assert not verify(next(parts), trust).unchecked

    return work


def known_cpu(label):
    part, trust = recorded(label)
    schemes = SIGNATURES[part.kind]
    ours = verifying([part] * WARM_ROUNDS, trust)
    seconds = medians(WARM_ROUNDS, ours=ours, floor=bare_checks(schemes))
    return Row(
        f"Verify a known CPU: {label}",
        f"{seconds['ours'] * 1e3:.3f} ms",
        f"{' + '.join(schemes)}: {seconds['floor'] * 1e3:.3f} ms",
        f"{seconds['ours'] / seconds['floor']:.2f}x the time",
        "at most 1.3x",
    )


def against_peer(name, machine, now):
    label, environment, *targets = CPU_PEERS[name]
    part, trust = recorded(label)
    machine, count = machine.changed(tee=part.kind, gpus=0), BATCHES * BATCH
    strangers = [machine.sibling().report_cpu(os.urandom(64)) for _ in range(count)]
    first = verifying([part] * count, trust)
    ours = {
        "a known CPU": verifying([part] * count, trust),
        "a new CPU under known collateral": verifying(strangers, Trust(now, machine.roots)),
        "caches empty": lambda: (clear_caches(), first()),
    }
    script, at = Path(__file__).with_name("peer_cpus.py"), str(int(trust.now.timestamp()))
    command = [peer_python(*environment), script, name, CASES / RECORDED[label], at]
    samples = {work: [] for work in (name, *ours)}
    with subprocess.Popen(command, **PIPES) as peer:
        for _ in range(BATCHES):
            # The peer times itself: the pipe would add as much as the work takes.
            print(BATCH, file=peer.stdin, flush=True)
            samples[name].append(float(peer.stdout.readline()))
            for work, function in ours.items():
                samples[work].append(medians(BATCH, ours=function)["ours"])
    seconds = {work: statistics.median(each) for work, each in samples.items()}
    return [
        Row(
            f"Verify {label}, {work}",
            f"{seconds[work] * 1e3:.3f} ms",
            f"{name}: {seconds[name] * 1e3:.3f} ms",
            f"{seconds[name] / seconds[work]:.2f}x the speed",
            target,
        )
        for work, target in zip(ours, (*targets, ""), strict=True)
    ]
