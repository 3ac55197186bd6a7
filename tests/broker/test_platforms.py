"""Which machines get a key, over real gRPC, on TDX, on Azure and with several GPUs."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import pytest

import keyvouch
from keyvouch import policies
from keyvouch_attest.evidence import Trust
from keyvouch_attest.intent import report_data
from keyvouch_attest.machine import verify_machine
from keyvouch_attest.policy import Policy, draft_policy
from keyvouch_attest.sim import Fault
from keyvouch_attest.sim.assembly import to_spec
from keyvouch_attest.sim.faults import possible
from keyvouch_attest.sim.settings import settle
from tests.broker.by_hand import bound, fresh_name, intent_for, refused, release
from tests.recorded import flipped, with_files

PLATFORMS = {
    "tdx": {"tee": "tdx", "gpus": 2},
    "tdx-v5": {"tee": "tdx", "quote_version": 5, "gpus": 0},
    "azure-snp": {"tee": "azure-snp", "gpus": 2},
    "azure-tdx": {"tee": "azure-tdx", "ak_certificate": True, "gpus": 2},
    "ppcie": {"tee": "snp", "gpu_mode": "ppcie"},
    "blackwell": {"tee": "tdx", "gpu": "blackwell", "gpus": 4},
}
CPUS = {"snp": {"tee": "snp", "gpus": 0}} | {
    name: PLATFORMS[name] for name in ("tdx", "tdx-v5", "azure-snp", "azure-tdx")
}

# The rules that each fault breaks. A later table that fits the machine overrides an earlier one.
SNP = {
    "debug": "snp.debug",
    "migration-agent": "snp.migration_agent",
    "wrong-vmpl": "snp.vmpl",
    "wrong-measurement": "snp.measurement",
    "wrong-host-data": "snp.host_data",
    "wrong-report-data": "binding.cpu",
    "old-firmware": "snp.reported_tcb",
    "old-committed-firmware": "snp.committed_tcb",
    "old-launch-firmware": "snp.launch_tcb",
    "no-alias-check": "snp.platform",
    "masked-chip-id": "snp.masked_chip_id snp.machine",
    "other-chip": "snp.machine",
    "bad-cpu-signature": "snp.report_signature",
    "vcek-other-tcb": "snp.tcb_mismatch",
    "vcek-other-chip": "snp.chip_mismatch",
    "expired-vcek": "snp.expired",
    "revoked-ask": "snp.revoked",
    "missing-crl": "snp.crl_missing",
    "stale-crl": "snp.crl_missing",
    "forged-crl": "snp.crl_signature",
    "untrusted-cpu-root": "snp.untrusted_root",
    "wrong-paravisor": "snp.measurement snp.id_key",
}
TDX = {
    "debug": "tdx.debug",
    "migration-agent": "tdx.migratable",
    "wrong-measurement": "tdx.mr_td",
    "wrong-host-data": "tdx.mr_config_id",
    "wrong-report-data": "binding.cpu",
    "old-firmware": "tdx.tcb_status",
    "old-launch-firmware": "tdx.tcb_status",
    "other-chip": "tdx.machine",
    "bad-cpu-signature": "tdx.quote_signature",
    "missing-crl": "tdx.pck_crl_missing",
    "stale-crl": "tdx.pck_crl_missing",
    "forged-crl": "tdx.crl_signature",
    "untrusted-cpu-root": "tdx.untrusted_root",
    **{f"wrong-rtmr{index}": "tdx.rtmr" for index in range(4)},
    "ccel-mismatch": "tdx.ccel_mismatch",
    "profiling": "tdx.profiling",
    "sept-ve": "tdx.sept_ve",
    "service-td": "tdx.service_td",
    "sw-hardening-needed": "tdx.tcb_status",
    "configuration-needed": "tdx.tcb_status",
    "configuration-and-sw-hardening-needed": "tdx.tcb_status",
    "old-firmware-configuration-needed": "tdx.tcb_status",
    "revoked-tcb": "tdx.tcb_revoked",
    "unknown-tcb": "tdx.no_tcb_level",
    "old-tdx-module": "tdx.tcb_status",
    "wrong-tdx-module": "tdx.module_mismatch",
    "old-qe": "tdx.tcb_status",
    "wrong-qe": "tdx.qe_mismatch",
    "debug-qe": "tdx.qe_mismatch",
    "bad-qe-signature": "tdx.qe_signature",
    "unbound-attestation-key": "tdx.qe_binding",
    "expired-pck": "tdx.expired",
    "revoked-pck": "tdx.revoked",
    "revoked-pck-ca": "tdx.revoked",
    "revoked-tcb-signer": "tdx.revoked",
    "missing-root-crl": "tdx.root_crl_missing",
    "stale-root-crl": "tdx.root_crl_missing",
    "forged-root-crl": "tdx.crl_signature",
    "old-evaluation-number": "tdx.evaluation",
    "missing-tcb-info": "tdx.tcb_info_missing",
    "stale-tcb-info": "tdx.tcb_info_missing",
    "forged-tcb-info": "tdx.tcb_info_signature",
    "swapped-tcb-info": "tdx.tcb_info_mismatch",
    "missing-qe-identity": "tdx.qe_identity_missing",
    "stale-qe-identity": "tdx.qe_identity_missing",
    "forged-qe-identity": "tdx.qe_identity_signature",
    "swapped-qe-identity": "tdx.qe_identity_format",
    "wrong-paravisor": "tdx.mr_td",
}
AZURE = {
    "wrong-vmpl": "azure.vmpl",
    "wrong-measurement": "azure.pcr",
    "wrong-pcr": "azure.pcr",
    "unselected-pcr": "azure.pcr_not_quoted",
    "pcr-digest-mismatch": "azure.pcr_digest",
    "no-secure-boot": "azure.vm_configuration",
    "unbound-vtpm-key": "azure.claims_binding",
    "quote-from-other-vm": "azure.tpm_signature",
    "bad-quote-signature": "azure.tpm_signature",
    "stale-paravisor-report": "azure.stale_report",
}
GPUS = {
    "missing-gpu": "gpus.count",
    "duplicate-gpu": "devices.duplicate",
    "wrong-gpu-nonce": "devices.nonce",
    "bad-gpu-signature": "nvidia.report_signature",
    "wrong-fwid": "nvidia.fwid",
    "no-fwid": "nvidia.no_fwid",
    "old-driver": "gpus.driver",
    "old-vbios": "gpus.vbios",
    "gpu-measurement": "nvidia.rim_mismatch",
    "wrong-rim": "nvidia.rim_mismatch",
    "forged-rim": "nvidia.rim_signature",
    "missing-rim": "nvidia.rim_missing",
    "expired-rim-signer": "nvidia.rim_expired",
    "revoked-rim-signer": "nvidia.revoked",
    "untrusted-rim-root": "nvidia.rim_untrusted_root",
    "revoked-gpu": "nvidia.revoked",
    "held-gpu": "nvidia.revoked",
    "missing-ocsp": "nvidia.ocsp_missing",
    "stale-ocsp": "nvidia.ocsp_missing",
    "forged-ocsp": "nvidia.ocsp_chain",
    "untrusted-gpu-root": "nvidia.untrusted_root",
    "gpu-devtools": "guest.gpu_devtools",
    "gpu-cc-off": "guest.gpu_cc_off",
    "mixed-modes": "devices.mixed_modes",
}
PPCIE = {
    "missing-gpu": "devices.topology",
    "duplicate-gpu": "devices.duplicate devices.topology",
    "gpu-other-switch": "devices.topology",
    "missing-switch": "devices.topology",
    "duplicate-switch": "devices.duplicate devices.topology",
    "switch-other-gpu": "devices.topology",
    "wrong-switch-nonce": "devices.nonce",
    "bad-switch-signature": "nvidia.report_signature",
    "switch-measurement": "nvidia.rim_mismatch",
    "forged-switch-rim": "nvidia.rim_signature",
    "missing-switch-rim": "nvidia.rim_missing",
    "revoked-switch": "nvidia.revoked",
}
# The broker remembers these of a chip, so each gets a machine of its own.
LASTING = {"revoked-pck", "revoked-gpu", "held-gpu", "revoked-switch"}


def rules_of(settings, fault):
    tee = settings["tee"]
    table = (TDX if tee.endswith("tdx") else SNP) | (AZURE if "azure" in tee else {}) | GPUS
    return (table | (PPCIE if settings.get("gpu_mode") == "ppcie" else {}))[fault].split()


def is_masked(settings, fault):
    """Whether what the broker keeps from a healthy machine makes up for the fault."""
    return fault == "wrong-rim" or rules_of(settings, fault)[0].endswith("_missing")


def cases(masked):
    return [
        (name, fault.value)
        for name, settings in PLATFORMS.items()
        for fault in possible(to_spec(settle(settings)))
        if is_masked(settings, fault) == masked
    ]


class Admitted:
    """A new machine under the sandbox's roots, and a key with the policy drafted from it."""

    def __init__(self, box, **settings):
        self.box, self.machine = box, box.machine.sibling(**settings)
        trust = Trust(datetime.now(UTC), self.machine.roots)
        self.policy = draft_policy(verify_machine(policies.gather([], self.machine), trust))
        self.key = box.create_key(fresh_name(), self.policy)

    def gets_key(self, *faults, key=None, **settings):
        key, machine = (
            key or self.key,
            self.machine.changed(**settings) if settings else self.machine,
        )
        with self.box.attest([key], machine=machine, faults=faults) as job:
            return job.simulated and job.keys == (f"{key}@1",)

    def key_with(self, name, value):
        """Another key, whose policy differs in one list."""
        policy, count = re.subn(rf"(?m)^{name} = \[[^]]*]", f"{name} = {value}", self.policy)
        assert count == 1
        return self.box.create_key(fresh_name(), policy)

    def check(self, evidence):
        """The rules that fail with no stored collateral."""
        appraisal = policies.check(Policy.parse(self.policy), evidence, datetime.now(UTC))
        assert appraisal.passed == (not appraisal.denials + appraisal.pending)
        return sorted({reason.rule for reason in appraisal.denials + appraisal.pending})


@pytest.fixture(scope="module")
def admitted(keyvouch_session):
    return cache(lambda name: Admitted(keyvouch_session, **(PLATFORMS | CPUS)[name]))


@pytest.mark.parametrize(("platform", "fault"), cases(masked=False))
def test_a_fault_is_denied_with_its_reason(platform, fault, box, admitted):
    settings = PLATFORMS[platform]
    one = Admitted(box, **settings) if fault in LASTING else admitted(platform)
    assert one.gets_key()
    with refused(*rules_of(settings, fault)):
        one.gets_key(fault)
    if fault in LASTING:
        with refused(*rules_of(settings, fault)):
            one.gets_key()


@pytest.mark.parametrize(("platform", "fault"), cases(masked=True))
def test_lacking_collateral_never_passes_unless_the_broker_has_it(platform, fault, admitted):
    one = admitted(platform)
    assert one.gets_key()
    rules = rules_of(PLATFORMS[platform], fault)
    assert one.check(policies.gather([], one.machine.spoiled(fault))) == rules
    # Until an operator puts an evaluation number in force, only a job's own document names one.
    if fault not in ("missing-tcb-info", "missing-qe-identity"):
        assert one.gets_key(fault)


@pytest.mark.parametrize(
    ("platform", "fault", "unseen"),
    [
        ("tdx", "stale-tcb-info", {"evaluation_number": 101}),
        ("azure-tdx", "stale-qe-identity", {"evaluation_number": 102}),
        ("azure-snp", "missing-ocsp", {}),
        ("ppcie", "missing-switch-rim", {"switch_version": "96.10.70.00.01"}),
        ("blackwell", "missing-rim", {"driver_version": "591.01.01"}),
    ],
)
def test_collateral_that_the_broker_lacks_too_means_retry_later(platform, fault, unseen, box):
    one = Admitted(box, **PLATFORMS[platform], **unseen)
    with refused(*rules_of(PLATFORMS[platform], fault), kind=keyvouch.RetryLater):
        one.gets_key(fault)
    assert one.gets_key()


def test_a_fault_that_does_not_fit_says_what_it_needs(admitted):
    fitting = set()
    for machine in (admitted(platform).machine for platform in PLATFORMS):
        fitting |= set(machine.possible_faults)
        for fault in set(Fault) - set(machine.possible_faults):
            with pytest.raises(keyvouch.InputError, match=f"^the fault {fault} needs "):
                machine.spoiled(fault)
    assert fitting == set(Fault)


def test_the_manual_gives_every_fault_with_its_rules():
    manual = (Path(__file__).parents[2] / "docs/simulator.md").read_text().splitlines()
    for fault in Fault:
        (row,) = (
            line for line in manual if line.startswith(f"| `{fault}` | {fault.description} |")
        )
        tables = (SNP, TDX, AZURE, GPUS, PPCIE)
        rules = {rule for table in tables for rule in table.get(fault, "").split()}
        assert set(re.findall(r"`(\w+\.\w+)`", row)) == rules


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_simulator_is_trusted_only_by_the_policies_that_name_it(platform, box, admitted):
    one = admitted(platform)
    roots = Policy.parse(one.policy).simulator_roots
    assert roots == one.machine.roots if one.machine.gpus else roots < one.machine.roots
    unnamed = one.key_with("simulator_roots", "[]")
    assert one.gets_key()
    with refused("policy.simulator") as denial:
        box.attest([one.key, unnamed], machine=one.machine)
    assert [reason.key for reason in denial.value.reasons] == [unnamed]


def test_a_policy_admits_only_its_platform(box, admitted):
    one = admitted("tdx")
    assert one.gets_key()
    with refused("policy.tee"):
        one.gets_key(tee="azure-tdx")


def test_the_certificate_of_the_attestation_key_can_be_required(admitted):
    one = admitted("azure-tdx")
    assert one.gets_key()
    with refused("azure.ak_certificate"):
        one.gets_key(ak_certificate=False)


def test_protected_pcie_needs_its_name_and_a_floor_for_the_switches(admitted):
    one = admitted("ppcie")
    evidence = policies.gather([], one.machine)

    def failures(name, line=""):
        text, count = re.subn(rf"(?m)^{name} = .*$", line, one.policy)
        assert count == 1
        appraisal = policies.check(Policy.parse(text), evidence, datetime.now(UTC))
        return [reason.rule for reason in appraisal.denials]

    assert one.check(evidence) == []
    assert failures("modes") == ["gpus.mode"] * 8
    newer = 'min_switch_bios = "96.10.FF.00.00"'
    assert failures("min_switch_bios", newer) == ["gpus.switch_bios"] * 4
    with pytest.raises(keyvouch.InputError, match="min_switch_bios must be stated"):
        failures("min_switch_bios")


def test_switches_follow_the_gpus_and_name_them(admitted):
    machine = admitted("ppcie").machine
    trust = Trust(datetime.now(UTC), machine.roots)
    devices = verify_machine(policies.gather([], machine), trust).devices
    gpus, switches = devices[:8], devices[8:]
    assert [each.mode for each in gpus] + [each.is_switch for each in switches] == ["PPCIE"] * 8 + [
        True
    ] * 4
    assert switches[3].claims()["gpu_pdis"] == [each.identity for each in gpus]
    assert gpus[7].claims()["switch_pdis"] == sorted(each.identity for each in switches)


# What each vendor-signed file gives when it is altered, expired, omitted, or swapped for that of
# another root.
INTEL = {
    "tcb-info.json": "tcb_info_signature tcb_info_missing tcb_info_missing tcb_info_signature",
    "qe-identity.json": (
        "qe_identity_signature qe_identity_missing qe_identity_missing qe_identity_signature"
    ),
    "pck-crl.der": "crl_signature pck_crl_missing pck_crl_missing crl_signature",
    "root-crl.der": "crl_signature root_crl_missing root_crl_missing crl_signature",
    "tcb-signing-chain.pem": (
        "signer_chain - qe_identity_missing+tcb_info_missing signer_untrusted_root"
    ),
}
AMD = {
    "crl.der": "crl_signature crl_missing crl_missing crl_signature",
    "vcek.der": "chain expired certificate_missing chain",
    "chain.pem": "chain - certificate_missing untrusted_root",
}
SPOILINGS = [
    (platform, name, how, [f"{settings['tee'][-3:]}.{each}" for each in rule.split("+")])
    for platform, settings in CPUS.items()
    for name, rules in (INTEL if settings["tee"].endswith("tdx") else AMD).items()
    for how, rule in zip(("altered", "expired", "omitted", "swapped"), rules.split(), strict=True)
    if rule != "-"  # the simulator's authorities never expire
]


def altered(name, body):
    """One character or bit of a signature is wrong."""
    if name.endswith(".der"):
        return flipped(body, -1)
    place = body.index(b"-----END") - 12 if name.endswith(".pem") else -8
    place -= body[place] == ord("\n")
    return body[:place] + (b"b" if body[place] == ord("a") else b"a") + body[place + 1 :]


@pytest.mark.parametrize(("platform", "name", "how", "rules"), SPOILINGS)
def test_each_item_of_collateral_is_checked(platform, name, how, rules, admitted):
    one = admitted(platform)
    evidence = policies.gather([], one.machine)
    assert one.check(evidence) == []
    if how in ("altered", "omitted"):
        body = altered(name, evidence.cpu.attachments[name]) if how == "altered" else None
    else:
        past = one.machine.at(datetime.now(UTC) - timedelta(days=3000))
        source = past if how == "expired" else one.machine.spoiled("untrusted-cpu-root")
        body = source.report_cpu(bytes(64)).attachments[name]
    assert one.check(replace(evidence, cpu=with_files(evidence.cpu, {name: body}))) == rules


@pytest.mark.parametrize("size", [0, 16])
@pytest.mark.parametrize("platform", CPUS)
def test_an_empty_or_short_binding_is_denied(platform, size, admitted, connection):
    one = admitted(platform)
    intent = intent_for(connection, [one.key])
    evidence = bound(one.machine, intent)
    binding = report_data(intent.SerializeToString(), evidence.devices)
    short = binding[:size]
    reports = [one.machine.report_cpu(short.ljust(64, b"\0"))]
    if "azure" in platform:  # only a TPM signs a nonce without padding it
        machine = one.machine.changed()
        machine._spec = replace(machine._spec, azure=replace(machine._spec.azure, nonce=short))
        reports.append(machine.report_cpu(binding))
    for report in reports:
        with refused("binding.cpu"):
            release(connection, intent, replace(evidence, cpu=report))
    assert release(connection, intent, evidence).wrapped_keys


@pytest.mark.parametrize("platform", CPUS)
def test_a_binding_cannot_be_left_out(platform, admitted, connection):
    one = admitted(platform)
    for value in (None, b"", bytes(32)):
        with pytest.raises(keyvouch.InputError, match="report data must be 64 bytes"):
            one.machine.report_cpu(value)
    intent = intent_for(connection, [one.key])
    evidence = bound(one.machine, intent)
    rule = {"snp": "snp.report_format", "tdx": "tdx.quote_format"}.get(evidence.cpu.kind)
    with refused(rule or "azure.tpm_format"):
        release(connection, intent, replace(evidence, cpu=replace(evidence.cpu, report=b"")))
    assert release(connection, intent, evidence).wrapped_keys


@pytest.mark.parametrize("tcb", ["reported_tcb", "committed_tcb", "launch_tcb"])
def test_each_component_of_azures_snp_firmware_has_a_floor(tcb, box):
    levels = {"fmc": 1, "bootloader": 1, "tee": 1, "snp": 5, "microcode": 81}
    one = Admitted(box, tee="azure-snp", product="Turin", gpus=0, **{tcb: levels})
    assert one.gets_key()
    for part, level in levels.items():
        with refused(f"snp.{tcb}"):
            one.gets_key(**{tcb: {part: level - 1}})


@pytest.mark.parametrize(
    ("tee", "fault", "status", "advisory"),
    [
        ("tdx", "sw-hardening-needed", "SWHardeningNeeded", 90001),
        ("tdx", "configuration-needed", "ConfigurationNeeded", 90002),
        (
            "tdx",
            "configuration-and-sw-hardening-needed",
            "ConfigurationAndSWHardeningNeeded",
            90002,
        ),
        ("tdx", "old-firmware", "OutOfDate", 90003),
        ("tdx", "old-firmware-configuration-needed", "OutOfDateConfigurationNeeded", 90003),
        ("tdx", "old-tdx-module", "OutOfDate", 90005),
        ("tdx", "old-launch-firmware", "TDRelaunchAdvised", 90005),
        ("tdx", "old-qe", "OutOfDate", 90006),
        ("azure-tdx", "old-firmware", "OutOfDate", 90003),
        ("azure-tdx", "old-launch-firmware", "TDRelaunchAdvised", 90005),
    ],
)
def test_old_tdx_firmware_passes_only_by_its_status_and_advisories(
    tee, fault, status, advisory, admitted
):
    one = admitted(tee)
    assert one.gets_key(quote_version=5)
    with refused("tdx.tcb_status") as denial:
        one.gets_key(fault, quote_version=5)
    assert denial.value.reasons[0].found == status
    assert one.gets_key(fault, quote_version=5, key=one.key_with("tcb_statuses", f'["{status}"]'))
    wary = one.key_with(
        "tcb_statuses", f'["{status}"]\ndenied_advisories = ["INTEL-SA-{advisory}"]'
    )
    with refused("tdx.advisory"):
        one.gets_key(fault, quote_version=5, key=wary)
