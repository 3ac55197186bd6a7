"""The simulator's evidence, as the production verifiers see it."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyvouch_attest.errors import InputError
from keyvouch_attest.evidence import Evidence, GpuState, NotGenuine, Trust
from keyvouch_attest.machine import verify_machine
from keyvouch_attest.sim import Fault, SimulatedMachine

NOW = datetime(2027, 3, 4, 5, 6, 7, tzinfo=UTC)
NONCE, BINDING = bytes(range(32)), bytes(range(64))
LAST = "device 1"

NOT_GENUINE = {
    Fault.BAD_CPU_SIGNATURE: ("cpu", "snp.report_signature"),
    Fault.VCEK_OTHER_TCB: ("cpu", "snp.tcb_mismatch"),
    Fault.VCEK_OTHER_CHIP: ("cpu", "snp.chip_mismatch"),
    Fault.EXPIRED_VCEK: ("cpu", "snp.expired"),
    Fault.REVOKED_ASK: ("cpu", "snp.revoked"),
    Fault.FORGED_CRL: ("cpu", "snp.crl_signature"),
    Fault.UNTRUSTED_CPU_ROOT: ("cpu", "snp.untrusted_root"),
    Fault.DUPLICATE_GPU: (LAST, "devices.duplicate"),
    Fault.WRONG_GPU_NONCE: (LAST, "devices.nonce"),
    Fault.BAD_GPU_SIGNATURE: (LAST, "nvidia.report_signature"),
    Fault.WRONG_FWID: (LAST, "nvidia.fwid"),
    Fault.FORGED_RIM: (LAST, "nvidia.rim_signature"),
    Fault.EXPIRED_RIM_SIGNER: (LAST, "nvidia.rim_expired"),
    Fault.REVOKED_RIM_SIGNER: (LAST, "nvidia.revoked"),
    Fault.UNTRUSTED_RIM_ROOT: (LAST, "nvidia.rim_untrusted_root"),
    Fault.REVOKED_GPU: (LAST, "nvidia.revoked"),
    Fault.HELD_GPU: (LAST, "nvidia.revoked"),
    Fault.FORGED_OCSP: (LAST, "nvidia.ocsp_chain"),
    Fault.UNTRUSTED_GPU_ROOT: (LAST, "nvidia.untrusted_root"),
}
UNCHECKED = {
    Fault.MISSING_CRL: ("cpu", "snp.crl_missing"),
    Fault.STALE_CRL: ("cpu", "snp.crl_missing"),
    Fault.MISSING_RIM: (LAST, "nvidia.rim_missing"),
    Fault.MISSING_OCSP: (LAST, "nvidia.ocsp_missing"),
    Fault.STALE_OCSP: (LAST, "nvidia.ocsp_missing"),
}
OLD_TCB = {"bootloader": 10, "tee": 0, "snp": 14, "microcode": 86}
OLD_DRIVER = {"driver_version": "535.104.05", "driver_rim_id": ..., "fwid": ..., "ueid": ...}
# Every claim that changes in the CPU and each of two GPUs, with its value where that is fixed.
CLAIMS = {
    Fault.DEBUG: [{"debug": True, "policy": 0xB0000}, {}, {}],
    Fault.MIGRATION_AGENT: [{"migrate_ma": True, "policy": 0x70000}, {}, {}],
    Fault.WRONG_VMPL: [{"vmpl": 2}, {}, {}],
    Fault.WRONG_MEASUREMENT: [{"measurement": ...}, {}, {}],
    Fault.WRONG_HOST_DATA: [{"host_data": ...}, {}, {}],
    Fault.OLD_FIRMWARE: [{"reported_tcb": OLD_TCB}, {}, {}],
    Fault.OLD_COMMITTED_FIRMWARE: [{"committed_tcb": OLD_TCB}, {}, {}],
    Fault.OLD_LAUNCH_FIRMWARE: [{"launch_tcb": OLD_TCB}, {}, {}],
    Fault.NO_ALIAS_CHECK: [{"platform_info": 0x05}, {}, {}],
    Fault.MASKED_CHIP_ID: [{"chip_id": "00" * 64}, {}, {}],
    Fault.OTHER_CHIP: [{"chip_id": ...}, {}, {}],
    Fault.WRONG_REPORT_DATA: [{"report_data": ...}, {}, {}],
    Fault.MISSING_GPU: [{}, {}],
    Fault.NO_FWID: [{}, {}, {"opaque_field_ids": ...}],
    Fault.OLD_DRIVER: [{}, OLD_DRIVER, OLD_DRIVER],
    Fault.OLD_VBIOS: [{}, {}, {"vbios_version": ..., "vbios_rim_id": ...}],
    Fault.GPU_MEASUREMENT: [{}, {}, {"rims_match": False}],
    Fault.WRONG_RIM: [{}, {}, {"rims_match": False}],
    Fault.MISSING_RIM: [{}, {}, {"rims_match": None}],
}
STATES = {
    Fault.GPU_DEVTOOLS: GpuState(confidential=True, devtools=True),
    Fault.GPU_CC_OFF: GpuState(confidential=False, devtools=False),
}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return SimulatedMachine.create(tmp_path_factory.mktemp("sim"), gpus=2, clock=lambda: NOW)


def collect(machine):
    return Evidence(machine.report_cpu(BINDING), machine.report_devices(NONCE))


def verified(machine, now=NOW):
    return verify_machine(collect(machine), Trust(now, machine.roots))


def places(reasons):
    return [(reason.subject, reason.rule) for reason in reasons]


def refusal(check, *arguments):
    with pytest.raises(NotGenuine) as raised:
        check(*arguments)
    return places(raised.value.reasons)


class Store:
    """Keeps collateral as a broker does."""

    def __init__(self):
        self.slots = defaultdict(list)

    def verified(self, machine, now=NOW):
        trust = Trust(now, machine.roots, lambda slot: [item.body for item in self.slots[slot]])
        try:
            result = verify_machine(collect(machine.at(now)), trust)
        except NotGenuine as error:
            self.keep(error.collateral)
            raise
        self.keep(item for part in result.parts for item in part.collateral)
        return result

    def keep(self, items):
        for item in items:
            kept = self.slots[item.slot]
            lasting = [old for old in kept if old.permanent or old.issued_at >= item.issued_at]
            self.slots[item.slot] = list(dict.fromkeys([*lasting, item]))


@pytest.mark.parametrize("certificate_table", [False, True])
@pytest.mark.parametrize("signing_key", ["vcek", "vlek"])
@pytest.mark.parametrize("version", [2, 3, 4, 5])
@pytest.mark.parametrize("product", ["Milan", "Genoa", "Turin"])
def test_every_cpu_is_genuine_only_under_its_roots(
    machine, product, version, signing_key, certificate_table
):
    machine = machine.changed(
        gpus=0,
        product=product,
        report_version=version,
        signing_key=signing_key,
        certificate_table=certificate_table,
    )
    result = verified(machine)
    cpu = result.cpu
    assert (cpu.product, cpu.report.version, cpu.signing_key) == (product, version, signing_key)
    assert (cpu.nonce, result.unchecked, result.devices) == (BINDING, (), ())
    assert bool(cpu.identity) == (signing_key == "vcek")
    assert cpu.report.platform_info & 1 << 5
    assert ("auxblob.bin" in collect(machine).cpu.attachments) == certificate_table
    assert machine.gpu_state() is None
    assert refusal(verify_machine, collect(machine), Trust(NOW)) == [("cpu", "snp.untrusted_root")]


@pytest.mark.parametrize(
    ("gpu", "count", "mode"),
    [("hopper", 1, "SPT"), ("hopper", 8, "SPT"), ("blackwell", 1, "SPT"), ("blackwell", 8, "MPT")],
)
def test_every_gpu_is_genuine_only_under_its_roots(machine, gpu, count, mode):
    machine = machine.changed(gpu=gpu, gpus=count)
    result = verified(machine)
    assert (result.unchecked, result.simulator_roots) == ((), machine.roots)
    assert len(machine.roots) == 3
    assert [
        (each.architecture, each.mode, each.nonce, each.rims_match, each.fwid_checked)
        for each in result.devices
    ] == [(gpu.upper(), mode, NONCE, True, True)] * count
    assert refusal(verify_machine, collect(machine), Trust(NOW, result.cpu.simulator_roots)) == [
        (f"device {index}", "nvidia.untrusted_root") for index in range(count)
    ]


@pytest.mark.parametrize("gpu", ["hopper", "blackwell"])
@pytest.mark.parametrize("fault", NOT_GENUINE | UNCHECKED | CLAIMS | STATES)
def test_a_fault_has_exactly_its_effect(machine, fault, gpu):
    machine = machine.changed(gpu=gpu)
    control, spoiled = verified(machine), machine.spoiled(fault)
    assert control.unchecked == ()
    assert machine.gpu_state() == GpuState(confidential=True, devtools=False)
    assert spoiled.gpu_state() == STATES.get(fault, machine.gpu_state())
    if fault in NOT_GENUINE:
        assert refusal(verified, spoiled) == [NOT_GENUINE[fault]]
        return
    result = verified(spoiled)
    assert places(result.unchecked) == ([UNCHECKED[fault]] if fault in UNCHECKED else [])
    expectations = CLAIMS.get(fault, [{}, {}, {}])
    assert len(result.parts) == len(expectations)
    for part, healthy, expected in zip(result.parts, control.parts, expectations, strict=False):
        changed = {k: v for k, v in part.claims().items() if v != healthy.claims()[k]}
        assert {k: ... if expected.get(k) is ... else v for k, v in changed.items()} == expected


def test_faults_combine(machine):
    spoiled = machine.spoiled("debug").spoiled("GPU_MEASUREMENT", Fault.MISSING_GPU, "debug")
    result = verified(spoiled)
    assert result.cpu.report.debug
    assert [device.rims_match for device in result.devices] == [False]
    assert spoiled.changed(faults=[]).gpus == 2


def test_a_fault_that_would_do_nothing_is_refused(machine):
    assert set(machine.possible_faults) == {*NOT_GENUINE, *UNCHECKED, *CLAIMS, *STATES}
    for fault in set(machine.possible_faults) - set(machine.changed(gpus=0).possible_faults):
        assert machine.changed(gpus=1).spoiled(fault).faults == (fault,)
        with pytest.raises(InputError, match=f"{fault} needs a machine with a GPU"):
            machine.changed(gpus=0).spoiled(fault)
    with pytest.raises(InputError, match="masked-chip-id needs an SEV-SNP CPU with a VCEK"):
        machine.changed(signing_key="vlek").spoiled(Fault.MASKED_CHIP_ID)
    with pytest.raises(InputError, match="old-driver would change nothing"):
        machine.changed(driver_version="535.104.05").spoiled(Fault.OLD_DRIVER)


@pytest.mark.parametrize("tcb", ["current_tcb", "reported_tcb", "committed_tcb", "launch_tcb"])
@pytest.mark.parametrize("part", ["fmc", "bootloader", "tee", "snp", "microcode"])
def test_one_part_of_one_tcb_can_be_set(machine, tcb, part):
    turin = machine.changed(product="Turin", gpus=0)
    healthy = verified(turin).cpu.claims()
    claims = verified(turin.changed(**{tcb: {part: 200}})).cpu.claims()
    assert claims == healthy | {tcb: healthy[tcb] | {part: 200}}


def test_a_sibling_differs_only_in_identity(machine):
    machine = machine.changed(measurement=b"m" * 48, host_data="AB" * 32)
    first, second = verified(machine), verified(machine.sibling(gpus=3))
    assert (first.cpu.report.measurement, first.cpu.report.host_data) == (b"m" * 48, b"\xab" * 32)
    assert second.cpu.claims() == first.cpu.claims() | {"chip_id": second.cpu.identity}
    assert len({part.identity for part in first.parts + second.parts}) == 7


def test_a_gpu_keeps_its_identity_across_drivers(machine):
    old, new = (verified(each).devices[0] for each in (machine.spoiled("old-driver"), machine))
    assert (old.identity, old.rims_match) == (new.identity, True)


def test_devices_share_their_common_collateral(machine):
    first, second = (part.attachments for part in collect(machine).devices)
    own = {name for name in first if first[name] is not second[name]}
    assert own == {"chain.pem", "ocsp/device-brom.der"}


@given(periods=st.integers(0, 60_000), seconds=st.sampled_from([-1, 0, 1, 9_999]))
def test_evidence_is_valid_at_any_time(machine, periods, seconds):
    moment = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=12 * periods, seconds=seconds)
    machine = machine.changed(gpus=1, signing_key="vlek").at(moment)
    for skew in (-30, 30):
        assert verified(machine, moment + timedelta(seconds=skew)).unchecked == ()


def test_a_running_machine_renews_its_collateral(machine):
    now = NOW
    running = machine.at(lambda: now)
    old = collect(running)
    now += timedelta(days=44)
    stale = verify_machine(old, Trust(now, machine.roots)).unchecked
    assert {reason.rule for reason in stale} == {"snp.crl_missing", "nvidia.ocsp_missing"}
    assert verified(running, now).unchecked == ()


@pytest.mark.parametrize("fault", UNCHECKED)
def test_stored_collateral_stands_in(machine, fault):
    store, spoiled = Store(), machine.spoiled(fault)
    assert places(Store().verified(spoiled).unchecked) == [UNCHECKED[fault]]
    store.verified(machine)
    assert store.verified(spoiled).unchecked == ()


def test_a_stored_rim_stands_in_for_a_wrong_one(machine):
    store, spoiled = Store(), machine.changed(gpus=1).spoiled(Fault.WRONG_RIM)
    assert store.verified(spoiled).devices[0].rims_match is False
    store.verified(machine.sibling())
    assert store.verified(spoiled).devices[0].rims_match is True


@pytest.mark.parametrize("fault", NOT_GENUINE | UNCHECKED | CLAIMS | STATES)
def test_only_a_revoked_or_held_gpu_outlasts_its_fault(machine, fault):
    store = Store()
    store.verified(machine)
    if fault in NOT_GENUINE:
        assert refusal(store.verified, machine.spoiled(fault)) == [NOT_GENUINE[fault]]
    else:
        store.verified(machine.spoiled(fault))
    if fault in (Fault.REVOKED_GPU, Fault.HELD_GPU):
        assert refusal(store.verified, machine) == [(LAST, "nvidia.revoked")]
        machine = machine.sibling()
    result = store.verified(machine)
    assert result.unchecked == ()
    assert all(device.rims_match for device in result.devices)


def test_a_later_answer_lifts_a_hold_but_not_a_revocation(machine):
    held, revoked, later = Store(), Store(), NOW + timedelta(hours=12)
    for store, fault in ((held, Fault.HELD_GPU), (revoked, Fault.REVOKED_GPU)):
        assert refusal(store.verified, machine.spoiled(fault)) == [(LAST, "nvidia.revoked")]
    assert held.verified(machine, later).unchecked == ()
    assert refusal(revoked.verified, machine, later) == [(LAST, "nvidia.revoked")]


def test_a_stored_crl_beats_an_older_one_that_is_brought(machine):
    store, spoiled = Store(), machine.spoiled(Fault.REVOKED_ASK)
    hiding = collect(spoiled)
    hiding.cpu.attachments["crl.der"] = collect(machine).cpu.attachments["crl.der"]
    healthy = verify_machine(hiding, Trust(NOW, machine.roots)).cpu.collateral[0]
    assert refusal(store.verified, spoiled) == [("cpu", "snp.revoked")]
    (revocation,) = store.slots[healthy.slot]
    assert revocation.issued_at > healthy.issued_at
    trust = Trust(NOW, machine.roots, lambda slot: [revocation.body] * (slot == healthy.slot))
    assert refusal(verify_machine, hiding, trust) == [("cpu", "snp.revoked")]


def test_bad_arguments_are_refused(machine):
    with pytest.raises(InputError, match="must be 32 bytes, not 64"):
        machine.report_devices(BINDING)
    with pytest.raises(InputError, match="must be 64 bytes, not 32"):
        machine.report_cpu(NONCE)
    with pytest.raises(InputError, match="time zone"):
        machine.at(NOW.replace(tzinfo=None)).report_cpu(BINDING)
    with pytest.raises(InputError, match="only in memory"):
        _ = machine.sibling().directory
