"""What a store adds to a verdict, where no recording has the revocations to show it."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from keyvouch_attest.evidence import Evidence, NotGenuine, Trust
from keyvouch_attest.machine import verify_machine
from keyvouch_attest.sim import Fault, SimulatedMachine
from keyvouch_attest.verifier import clear_caches, verify
from keyvouch_attest.wants import Needs
from tests.recorded import kept, refused, storing, with_files

NOW = datetime(2027, 3, 10, 12, tzinfo=UTC)
LATER = NOW + timedelta(days=3)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return SimulatedMachine.create(tmp_path_factory.mktemp("machine"), gpus=2).at(NOW)


def last_gpu(machine):
    return machine.report_devices(bytes(32))[-1]


def test_roots_are_checked_even_when_everything_is_cached(machine):
    for part in (machine.report_cpu(bytes(64)), last_gpu(machine)):
        used = verify(part, Trust(NOW, machine.roots)).simulator_roots
        assert used
        for root in used:
            (rule,) = refused(part, Trust(NOW, machine.roots - {root})).rules
            assert rule.endswith("untrusted_root")


def test_a_revocation_is_for_good_and_a_hold_until_a_newer_word(machine):
    trust, later = Trust(NOW, machine.roots), Trust(LATER, machine.roots)
    revoked = kept(refused(last_gpu(machine.spoiled(Fault.REVOKED_GPU)), trust))
    held = kept(refused(last_gpu(machine.spoiled(Fault.HELD_GPU)), trust))
    older, newer = last_gpu(machine.at(NOW - timedelta(days=1))), last_gpu(machine.at(LATER))
    assert verify(newer, storing(later, *held)).unchecked == ()
    for part, stored in ((older, held), (older, revoked), (newer, revoked)):
        assert refused(part, storing(later, *stored)).rules == {"nvidia.revoked"}


def test_a_stored_rim_is_refused_once_its_signer_is_revoked(machine):
    trust = Trust(NOW, machine.roots)
    spoiled = last_gpu(machine.spoiled(Fault.REVOKED_RIM_SIGNER))
    revocation = kept(refused(spoiled, trust))
    bare = replace(spoiled, attachments={"chain.pem": spoiled.attachments["chain.pem"]})
    silent = with_files(bare, {"driver-rim.xml": spoiled.attachments["driver-rim.xml"]})
    rim = kept(verify(silent, trust))
    assert kept(verify(bare, storing(trust, *rim))) == rim
    assert refused(bare, storing(trust, *rim, *revocation)).rules == {"nvidia.revoked"}


@pytest.mark.parametrize(
    "fault", [Fault.GPU_MEASUREMENT, Fault.WRONG_RIM, Fault.MISSING_RIM, Fault.MISSING_OCSP]
)
def test_a_gpu_is_judged_alike_alone_and_beside_a_healthy_one(machine, fault):
    trust, gpus = Trust(NOW, machine.roots), machine.spoiled(fault).report_devices(bytes(32))
    together = verify_machine(Evidence(machine.report_cpu(bytes(64)), gpus), trust).devices
    assert together == tuple(verify(gpu, trust) for gpu in gpus)
    assert [bool(gpu.rims_match and not gpu.unchecked) for gpu in together] == [True, False]


@pytest.mark.parametrize("tee", [None, "tdx"])
def test_what_is_remembered_never_changes_a_verdict(machine, tee):
    machine = machine.changed(tee=tee or "snp")

    def part_of(*faults):
        spoiled = machine.spoiled(*faults)
        return spoiled.report_cpu(bytes(64)) if tee else last_gpu(spoiled)

    def outcome(part, trust):
        needs = Needs()
        try:
            result = verify(part, replace(trust, needs=needs))
        except NotGenuine as error:
            result = (error.reasons, error.collateral)
        return result, needs

    trust, healthy = Trust(NOW, machine.roots), part_of()
    revoked = part_of(Fault("revoked-pck" if tee else "revoked-rim-signer"))
    wrong = part_of(Fault("old-firmware" if tee else "gpu-measurement"))
    bare = replace(
        healthy, attachments={} if tee else {"chain.pem": healthy.attachments["chain.pem"]}
    )
    stores = ([], kept(verify(healthy, trust)), kept(refused(revoked, trust)))
    questions = [
        (part, storing(replace(trust, now=NOW + timedelta(days)), *store))
        for part in (healthy, wrong, bare)
        for store in stores
        for days in (0, 60, 0, -60)
    ]
    remembered = [outcome(*question) for question in questions]
    assert [outcome(*question) for question in reversed(questions)] == remembered[::-1]
    for question, expected in zip(questions, remembered, strict=True):
        clear_caches()
        assert outcome(*question) == expected


def test_a_machines_refusal_carries_every_revocation(machine):
    spoiled = machine.spoiled(Fault.REVOKED_ASK, Fault.REVOKED_GPU)
    evidence = Evidence(spoiled.report_cpu(bytes(64)), spoiled.report_devices(bytes(32)))
    with pytest.raises(NotGenuine) as caught:
        verify_machine(evidence, Trust(NOW, machine.roots))
    assert caught.value.rules == {"snp.revoked", "nvidia.revoked"}
    assert [item.permanent for item in caught.value.collateral] == [True, True]
