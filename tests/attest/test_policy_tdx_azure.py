"""TDX and Azure policies, on evidence recorded on real machines."""

import tomllib
from dataclasses import replace

import pytest
import tomli_w

from keyvouch_attest.errors import InputError
from keyvouch_attest.evidence import Evidence
from keyvouch_attest.machine import verify_machine
from keyvouch_attest.policy import Policy, draft_policy
from keyvouch_attest.tdx.layout import BODY_FIELDS
from tests.recorded import case

TDX, OLD = "tdx/v4-uptodate", "tdx/v4-outofdate-after-recovery"
AZURE_SNP, AZURE_TDX = "azure/snp-genoa-v3", "azure/tdx-v4-collateral"
HASH, PCR = "ab" * 48, "ab" * 32


def machine_of(name):
    part, trust = case(name)
    return verify_machine(Evidence(part), trust)


def drafted(name):
    return tomllib.loads(draft_policy(machine_of(name)))


def policy_for(name, waivers=(), **changes):
    """The draft, with fields of its entry replaced, or removed where None."""
    table = drafted(name)
    entry = {key: v for key, v in (table["cpu"][0] | changes).items() if v is not None}
    return Policy.parse(tomli_w.dumps(table | {"cpu": [entry], "waivers": list(waivers)}))


def appraise(name, cpu=None, **changes):
    machine = machine_of(name)
    machine = replace(machine, cpu=cpu or machine.cpu)
    return policy_for(name, **changes).appraise(machine, case(name)[1].now)


def denied(name, cpu=None, **changes):
    return {reason.rule for reason in appraise(name, cpu, **changes).denials}


def with_field(cpu, name, value):
    body = bytearray(cpu.quote.body)
    body[BODY_FIELDS[name]] = value
    return replace(cpu, quote=cpu.quote._replace(body=bytes(body)))


@pytest.mark.parametrize(
    "name",
    [
        *(TDX, "tdx/v4-gcp-ccel", "tdx/v5-td15-uptodate", "tdx/v5-td15ex-uptodate"),
        *(AZURE_SNP, AZURE_TDX, "azure/snp-milan-v2", "azure/snp-milan-v3-user-data"),
    ],
)
def test_a_draft_admits_its_machine_and_no_other(name):
    assert appraise(name).passed
    for other in {TDX, AZURE_SNP, AZURE_TDX, "snp/genoa-v5"} - {name}:
        rules = denied(name, machine_of(other).cpu)
        assert rules
        assert ("policy.tee" in rules) == (case(other)[0].kind != case(name)[0].kind)


def test_a_draft_never_admits_what_is_unsafe_or_unchecked():
    assert denied("tdx/v4-debug") == {"tdx.debug"}
    assert denied("tdx/v4-azure-outofdate") == {"tdx.sept_ve", "tdx.tcb_status"}
    waiver = {"rule": "tdx.sept_ve", "hardware": "any", "expires": "2030-01-01", "reason": "old"}
    appraisal = appraise("azure/tdx-v4", waivers=[waiver])
    assert (appraisal.denials, len(appraisal.pending), appraisal.passed) == ((), 4, False)


@pytest.mark.parametrize(
    ("name", "changes", "rule"),
    [
        *(
            (name, changes, rule)
            for name in (TDX, AZURE_TDX)
            for changes, rule in [
                ({"mr_td": HASH}, "tdx.mr_td"),
                ({"mr_config_id": HASH}, "tdx.mr_config_id"),
                ({"mr_owner": HASH}, "tdx.mr_owner"),
                ({"mr_owner_config": HASH}, "tdx.mr_owner_config"),
                ({"mr_seam": HASH}, "tdx.mr_seam"),
                ({"xfam": "ab" * 8}, "tdx.xfam"),
                ({"fmspcs": "ab" * 6}, "tdx.fmspc"),
                ({"machines": {"other": "ab" * 16}}, "tdx.machine"),
                ({"min_evaluation": 20}, "tdx.evaluation"),
                ({"tcb_statuses": "OutOfDate"}, "tdx.tcb_status"),
                ({"min_tee_tcb_svn": "00" * 15 + "01"}, "tdx.tee_tcb_svn"),
            ]
        ),
        *(
            (name, changes, rule)
            for name in (AZURE_SNP, AZURE_TDX)
            for changes, rule in [
                ({"pcrs": {"11": PCR}}, "azure.pcr"),
                ({"vm_configuration": {"console_enabled": False}}, "azure.vm_configuration"),
                ({"vm_configuration": {"secure-boot": 1}}, "azure.vm_configuration"),
                ({"vm_configuration": {"unreported": False}}, "azure.vm_configuration"),
                ({"require_fresh_report": True}, "azure.stale_report"),
            ]
        ),
        (AZURE_SNP, {"measurements": HASH}, "snp.measurement"),
        (AZURE_SNP, {"measurements": None, "id_keys": HASH}, "snp.id_key"),
        (AZURE_SNP, {"min_guest_svn": 1 << 31}, "snp.guest_svn"),
        (AZURE_SNP, {"machines": {"other": "ab" * 64}}, "snp.machine"),
        (AZURE_SNP, {"require_ak_certificate": True}, "azure.ak_certificate"),
    ],
)
def test_each_field_is_enforced(name, changes, rule):
    assert denied(name, **changes) == {rule}


def test_rtmrs_match_as_whole_images():
    own = drafted(TDX)["cpu"][0]["rtmrs"]
    others = [[*own[:index], HASH, *own[index + 1 :]] for index in range(4)]
    for index, image in enumerate(others):
        (reason,) = appraise(TDX, rtmrs=image).denials
        assert (reason.rule, reason.message) == ("tdx.rtmr", f"rtmr{index} is not allowed")
    assert denied(TDX, rtmrs=others) == {"tdx.rtmr"}
    assert appraise(TDX, rtmrs=[*others, own]).passed


def test_pcrs_match_as_whole_images_and_must_be_quoted():
    own, cpu = drafted(AZURE_SNP)["cpu"][0]["pcrs"], machine_of(AZURE_SNP).cpu
    others = [own | {"4": PCR}, own | {"7": PCR}]
    assert denied(AZURE_SNP, pcrs=others) == {"azure.pcr"}
    assert appraise(AZURE_SNP, pcrs=[*others, {"PCR04": own["4"].upper()}]).passed
    without = replace(cpu, pcrs={index: v for index, v in cpu.pcrs.items() if index != 8})
    assert denied(AZURE_SNP, without) == {"azure.pcr_not_quoted"}


def test_either_pin_on_the_snp_paravisor_is_enough():
    assert appraise(AZURE_SNP, measurements=None).passed
    assert appraise(AZURE_SNP, id_keys=None).passed


def test_statuses_and_advisories():
    first, *rest = machine_of(OLD).cpu.tcb.advisories
    assert denied(OLD, tcb_statuses=None) == {"tdx.tcb_status"}
    lenient = {"tcb_statuses": ["up to date", "out-of-date"]}
    assert appraise(OLD, **lenient).passed
    assert appraise(OLD, **lenient, accepted_advisories=[first.lower(), *rest]).passed
    for changes in ({"accepted_advisories": rest}, {"denied_advisories": first}):
        (reason,) = appraise(OLD, **lenient, **changes).denials
        assert (reason.rule, reason.found) == ("tdx.advisory", first)


def test_each_attribute_bit():
    machine, policy, now = machine_of(TDX), policy_for(TDX), case(TDX)[1].now
    rules = {0: "debug", 17: "service_td", 28: "sept_ve", 29: "migratable"}
    rules |= dict.fromkeys((4, 5, 6), "profiling")
    reserved = (1, 2, 3, *range(7, 16), *range(23, 27), *range(32, 62))
    rules |= dict.fromkeys(reserved, "reserved_attributes")
    for bit in range(64):
        value = (machine.cpu.quote.attributes ^ 1 << bit).to_bytes(8, "little")
        spoiled = replace(machine, cpu=with_field(machine.cpu, "td_attributes", value))
        found = [reason.rule for reason in policy.appraise(spoiled, now).denials]
        assert found == ([f"tdx.{rules[bit]}"] if bit in rules else [])


@pytest.mark.parametrize("field", ["mr_servicetd", "init_servtd_hash", "cur_servtd_hash"])
def test_a_service_td_must_be_listed(field):
    name = "tdx/v5-td15ex-uptodate"
    bound = with_field(machine_of(name).cpu, field, bytes.fromhex(HASH))
    assert denied(name, bound) == {"tdx.service_td"}
    assert appraise(name, bound, service_tds=HASH).passed


def test_a_waiver_admits_one_debug_guest_for_a_time():
    name = "tdx/v4-debug"
    ppid = machine_of(name).cpu.identity
    waiver = {"rule": "tdx.debug", "hardware": ppid, "expires": "2023-07-01", "reason": "bring-up"}
    appraisal = appraise(name, waivers=[waiver])
    assert (appraisal.passed, [each.rule for each in appraisal.waived]) == (True, ["tdx.debug"])
    for change in ({"hardware": "ab" * 16}, {"expires": "2023-06-01"}):
        assert denied(name, waivers=[waiver | change]) == {"tdx.debug"}


def test_one_policy_for_several_platforms():
    names = (TDX, AZURE_SNP, AZURE_TDX, "snp/genoa-v5")
    table = {"cpu": [drafted(name)["cpu"][0] for name in names], "gpus": {"count": 0}}
    policy = Policy.parse(tomli_w.dumps(table))
    assert all(policy.appraise(machine_of(name), case(name)[1].now).passed for name in names)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        *((TDX, {f: None}, f"{f} must be stated") for f in ("tee", "mr_td", "rtmrs", "machines")),
        *((AZURE_TDX, {f: None}, f"{f} must be stated") for f in ("mr_td", "min_evaluation")),
        *((AZURE_SNP, {f: None}, f"{f} must be stated") for f in ("pcrs", "min_tcb", "machines")),
        *((TDX, {f: "any"}, '"any" is not allowed') for f in ("mr_td", "rtmrs")),
        *((AZURE_SNP, {f: "any"}, '"any" is not') for f in ("pcrs", "measurements", "id_keys")),
        (TDX, {"rtmrs": [HASH, HASH, HASH, "any"]}, '"any" is not allowed'),
        (TDX, {"rtmrs": [HASH] * 3}, "all four"),
        (TDX, {"rtmrs": []}, "all four"),
        (TDX, {"tcb_statuses": "Revoked"}, "expected one of UpToDate"),
        (TDX, {"mrtd": HASH}, "did you mean 'mr_td'"),
        (TDX, {"tee": "sgx"}, "unknown TEE 'sgx'"),
        (TDX, {"tee": "nvidia"}, "unknown TEE 'nvidia'"),
        (AZURE_TDX, {"rtmrs": [HASH] * 4}, "unknown field 'rtmrs'"),
        (AZURE_SNP, {"measurements": None, "id_keys": None}, "to pin Azure's paravisor"),
        (AZURE_SNP, {"measurements": None, "id_keys": "00" * 48}, "without an ID key"),
        (AZURE_SNP, {"vmpl": 2}, "vmpl must be 0"),
        (AZURE_SNP, {"pcrs": {}}, "at least one of PCRs 0 to 15"),
        (AZURE_SNP, {"pcrs": []}, "expected a table"),
        (AZURE_SNP, {"pcrs": {"16": PCR, "23": PCR}}, "prove nothing about boot"),
        (AZURE_SNP, {"pcrs": {"24": PCR}}, "not a PCR"),
        (AZURE_SNP, {"pcrs": {"4": PCR, "04": PCR}}, "stated twice"),
    ],
)
def test_a_mistake_is_named(name, changes, cause):
    with pytest.raises(InputError, match=r"cpu\[1\]") as caught:
        policy_for(name, **changes)
    assert cause in str(caught.value)
