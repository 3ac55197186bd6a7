"""TDX and Azure evidence recorded on real machines, whole and with one thing spoiled."""

import hashlib
import json
import ssl
import struct
from dataclasses import replace
from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyvouch_attest.azure.hcl import HclReport, read_claims
from keyvouch_attest.azure.verify import padded_nonce
from keyvouch_attest.evidence import NotGenuine
from keyvouch_attest.pki.der import split
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.tdx import tcb
from keyvouch_attest.tdx.chain import verify_signer
from keyvouch_attest.tdx.documents import QeIdentity, TcbInfo, verify_document
from keyvouch_attest.verifier import clear_caches, verify
from tests.recorded import answer, case, flipped, kept, not_made, refused, storing, with_files
from tests.shared import SHARED, shared

CASES = sorted(
    f"{vendor}/{path.parent.name}"
    for vendor in ("tdx", "azure")
    for path in (SHARED / "evidence" / vendor).glob("*/case.json")
)
REFUSALS = {
    "tdx/v5-td15-no-tcb-level": {"tdx.no_tcb_level"},
    "azure/bad-snp-quote-from-other-vm": {"azure.tpm_signature"},
}
TDX, LOGGED, NEWER = "tdx/v4-uptodate", "tdx/v4-gcp-ccel", "tdx/v4-outofdate-after-recovery"
AZURE_SNP, AZURE_TDX = "azure/snp-genoa-v3", "azure/tdx-v4-collateral"
COLLATERAL = {  # with the rule for an altered item, and those for a missing one
    "tcb-info.json": ("tdx.tcb_info_signature", {"tdx.tcb_info_missing"}),
    "qe-identity.json": ("tdx.qe_identity_signature", {"tdx.qe_identity_missing"}),
    "pck-crl.der": ("tdx.crl_signature", {"tdx.pck_crl_missing"}),
    "root-crl.der": ("tdx.crl_signature", {"tdx.root_crl_missing"}),
    "tcb-signing-chain.pem": (
        "tdx.signer_chain",
        {"tdx.tcb_info_missing", "tdx.qe_identity_missing"},
    ),
}


def warm(name):
    """A case that has just passed, so that a refusal also shows that no cache hides it."""
    part, trust = case(name)
    assert not verify(part, trust).unchecked
    return part, trust


def file_of(name, file):
    return case(name)[0].attachments[file]


def pem_start(quote):
    return quote.index(b"-----BEGIN")


def test_claims_that_any_guest_could_nest_deeply_are_refused():
    claims = file_of(AZURE_SNP, "hcl-report.bin")[1236:].rstrip(b"\0")

    def read(depth):
        nested = b'"vm-configuration":{"x":' + b"[" * depth + b"]" * depth + b","
        body = claims.replace(b'"vm-configuration":{', nested)
        signed = hashlib.sha512(body).digest()
        return read_claims(HclReport(b"", body, signed), signed)

    assert read(2).vm_configuration["x"] == [[]]
    with pytest.raises(NotGenuine, match="too many lists"):
        read(500)


def test_all_63_cases_are_found():
    assert len(list(shared("evidence").glob("*/*/case.json"))) >= 63
    assert len(CASES) >= 16


@pytest.mark.parametrize("name", CASES)
def test_verdict_and_claims(name):
    expected, (part, trust) = answer(name), case(name)
    assert part.kind == expected["kind"]
    clear_caches()
    if expected["genuine"]:
        verified = verify(part, trust)
        assert verify(part, trust) == verified
        assert bool(verified.unchecked) == (name == "azure/tdx-v4")
        claims = json.loads(json.dumps(verified.claims()))
        if part.kind == "tdx":
            assert claims["component_status"] == expected["component_status"]
    else:
        error = refused(part, trust)
        assert error.rules == REFUSALS[name]
        claims = error.claims
    assert claims["simulated"] is False
    assert {claim: claims[claim] for claim in expected["claims"]} == expected["claims"]


@pytest.mark.parametrize("name", [TDX, "tdx/v5-td15ex-uptodate", AZURE_SNP])
def test_no_byte_of_a_quote_can_be_flipped(name):
    part, trust = warm(name)
    end = pem_start(part.report) if part.kind == "tdx" else len(part.report)
    for index in range(end):
        spoiled = replace(part, report=flipped(part.report, index, 1 << index % 8))
        assert refused(spoiled, trust).reasons


def test_no_certificate_in_a_quote_can_be_changed():
    part, trust = warm(TDX)
    for index in range(pem_start(part.report), len(part.report.rstrip(b"\0")), 3):
        try:
            verified = verify(replace(part, report=flipped(part.report, index, 0x10)), trust)
        except NotGenuine:
            continue
        # Base64 has spare bits before its padding.
        assert part.report[index + 1 : index + 2] == b"="
        assert verified.pck == verify(part, trust).pck


@pytest.mark.parametrize(
    ("place", "value", "rule", "named"),
    [
        (0, b"\3", "tdx.quote_version", "found 3"),
        (0, b"\6", "tdx.quote_version", "found 6"),
        (2, b"\3", "tdx.quote_format", "attestation key"),
        (4, b"\0", "tdx.quote_format", "SGX"),
        (12, b"\0", "tdx.qe_vendor", "009a7233"),
        (48, b"\1", "tdx.quote_version", "body types"),
        (48, b"\2", "tdx.quote_format", "wrong size"),
        (200, b"?", "tdx.quote_signature", "attestation key"),
        (702 + 70, b"?", "tdx.qe_binding", "another attestation key"),
        (702 + 132, b"\5", "tdx.quote_format", "type 6"),
        (702 + 200, b"?", "tdx.qe_signature", "platform's key"),
    ],
)
def test_what_is_wrong_in_a_quote_is_named(place, value, rule, named):
    part, trust = warm("tdx/v5-td15-uptodate")
    report = part.report[:place] + value + part.report[place + 1 :]
    error = refused(replace(part, report=report), trust)
    assert error.rules == {rule}
    assert named in str(error)


def test_only_zeros_may_follow_a_quote():
    part, trust = warm(TDX)
    whole = len(part.report) - 70
    for report in (part.report[:whole], part.report + bytes(4000)):
        assert verify(replace(part, report=report), trust) == verify(part, trust)
    cut = [part.report[:size] for size in (*range(0, whole, 11), whole - 1)]
    for report in (*cut, part.report + b"\1", part.report + b"\1\0", part.report + bytes(1 << 16)):
        assert refused(replace(part, report=report), trust).rules == {"tdx.quote_format"}


@pytest.mark.parametrize("file", COLLATERAL)
def test_altered_collateral_is_refused(file):
    part, trust = warm(TDX)
    is_chain = file.endswith(".pem")
    body = split(part.attachments[file])[0] if is_chain else part.attachments[file]
    for index in range(0, len(body), 1 + len(body) // 150):
        altered = with_files(part, {file: flipped(body, index)})
        assert refused(altered, trust).rules <= {COLLATERAL[file][0], "tdx.signer_untrusted_root"}


@pytest.mark.parametrize("file", COLLATERAL)
def test_omitted_collateral_is_never_a_pass(file):
    part, trust = warm(TDX)
    verified = verify(with_files(part, {file: None}), trust)
    assert not_made(verified) == COLLATERAL[file][1]
    assert (verified.claims()["tcb_status"] is None) == (not file.endswith(".der"))


@pytest.mark.parametrize("file", COLLATERAL)
def test_expired_collateral_is_never_a_pass(file):
    part, trust = warm(TDX)
    expired = with_files(part, {file: file_of("tdx/v4-debug", file)})
    if file == "tcb-info.json":  # the only recording for the same family is newer
        part, trust = warm(NEWER)
        expired = with_files(part, {file: file_of(TDX, file)})
    assert not_made(verify(expired, trust)) == COLLATERAL[file][1]


def test_collateral_counts_only_between_its_dates():
    part, trust = warm(TDX)
    start, end = (datetime.fromisoformat(answer(TDX)[key]) for key in ("valid_from", "valid_until"))
    second = timedelta(seconds=1)
    for now, current in ((end, True), (end + second, False), (start, True)):
        assert bool(verify(part, replace(trust, now=now)).unchecked) != current
    assert verify(part, replace(trust, now=start - 31 * second)).unchecked
    assert refused(part, replace(trust, now=end.replace(year=2040))).rules == {"tdx.expired"}


@pytest.mark.parametrize("file", COLLATERAL)
def test_swapped_collateral_is_refused(file):
    part, trust = warm(TDX)
    for other in COLLATERAL.keys() - {file}:
        swapped = with_files(part, {file: part.attachments[other]})
        assert refused(swapped, trust).rules == {COLLATERAL[file][0]}


def test_authentic_collateral_for_something_else_is_refused():
    part, trust = warm(TDX)
    other_family = with_files(part, {"tcb-info.json": file_of(LOGGED, "tcb-info.json")})
    assert refused(other_family, trust).rules == {"tdx.tcb_info_mismatch"}
    renamed = part.attachments["qe-identity.json"].replace(b"enclaveIdentity", b"tcbInfo")
    error = refused(with_files(part, {"tcb-info.json": renamed}), trust)
    assert (error.rules, error.reasons[0].found) == ({"tdx.tcb_info_format"}, "TD_QE")
    pck_ca = split(part.report[pem_start(part.report) :])[1]
    error = refused(with_files(part, {"tcb-signing-chain.pem": pck_ca}), trust)
    assert "is not meant to sign" in str(error)
    twice = b'{"tcbInfo":{},' + part.attachments["tcb-info.json"][1:]
    error = refused(with_files(part, {"tcb-info.json": twice}), trust)
    assert error.rules == {"tdx.tcb_info_signature"}


def test_files_as_people_save_them():
    part, trust = warm(TDX)
    files = part.attachments
    crl = ssl.DER_cert_to_PEM_cert(files["pck-crl.der"]).replace("CERTIFICATE", "X509 CRL")
    saved = {
        "pck-crl.der": crl.replace("\n", "\r\n").encode(),
        "tcb-signing-chain.pem": b"".join(reversed(split(files["tcb-signing-chain.pem"]))),
        "tcb-info.json": b"\xef\xbb\xbf" + files["tcb-info.json"] + b"\r\n",
    }
    verified = verify(with_files(part, saved), trust)
    assert (verified.claims(), verified.unchecked) == (verify(part, trust).claims(), ())


@pytest.mark.parametrize(("name", "number"), [(TDX, 17), (AZURE_TDX, 19)])
def test_returned_collateral_alone_gives_the_same_result(name, number):
    part, trust = warm(name)
    first = verify(part, trust)
    bare = with_files(part, dict.fromkeys([*COLLATERAL, "collateral.json"]))
    stored = storing(replace(trust, intel_evaluation=number), *kept(first))
    assert verify(bare, stored) == verify(part, stored) == first
    assert len(verify(bare, replace(trust, intel_evaluation=number)).unchecked) == 4
    garbled = storing(stored, *((slot, b"?" + body) for slot, body in kept(first)))
    assert verify(part, garbled) == first


def test_an_older_evaluation_than_the_operators_does_not_count():
    part, trust = warm(TDX)
    assert verify(part, replace(trust, intel_evaluation=17)).tcb.status == "UpToDate"
    verified = verify(part, replace(trust, intel_evaluation=18))
    assert verified.tcb is None
    assert not_made(verified) == {"tdx.tcb_info_missing", "tdx.qe_identity_missing"}
    assert "number 18 or higher" in verified.unchecked[0].message
    assert verified.unchecked[0].found.startswith("number 17")


def test_a_newer_evaluation_counts_only_for_the_job_that_brings_it():
    part, trust = warm(NEWER)  # its TCB info has number 20
    learned = storing(trust, *kept(verify(part, trust)))
    bare = with_files(part, {"tcb-info.json": None})
    assert verify(part, replace(learned, intel_evaluation=19)).tcb.status == "OutOfDate"
    assert not_made(verify(bare, replace(learned, intel_evaluation=19))) == {"tdx.tcb_info_missing"}
    assert not_made(verify(bare, replace(learned, intel_evaluation=20))) == {
        "tdx.qe_identity_missing"
    }


@pytest.mark.parametrize(
    ("launch", "running", "status"),
    [(11, 11, "UpToDate"), (6, 11, "TDRelaunchAdvised"), (4, 6, "OutOfDate")],
)
def test_a_module_updated_since_launch_needs_a_relaunch(launch, running, status):
    """Under this TCB info, module 1 is up to date from SVN 11."""
    part, trust = warm("tdx/v5-td15ex-uptodate")
    verified, files = verify(part, trust), part.attachments
    quote, pck = verified.quote, verified.pck
    signer = verify_signer(files["tcb-signing-chain.pem"], pck.root, Inquiry(trust))
    info = verify_document(TcbInfo, files["tcb-info.json"], signer)
    identity = verify_document(QeIdentity, files["qe-identity.json"], signer)
    rest = quote.body[tcb.MODULE_FIELDS][2:]
    svns = bytes([launch, 1]) + rest, bytes([running, 1]) + rest[:14]
    firmware = tcb.Firmware(pck.svns, pck.pce_svn, *svns)
    assert tcb.combine(info, firmware, identity, quote.qe_report).status == status


def test_the_event_log_is_replayed():
    part, trust = warm(LOGGED)
    log = part.attachments["ccel.bin"].rstrip(b"\xff")

    def replays(body):
        claims = verify(with_files(part, {"ccel.bin": body}), trust).claims()
        return claims["ccel_events"], claims["ccel_replays"]

    def event(index, kind=13):
        return struct.pack("<IIIH48sI", index, kind, 1, 0x0C, b"d" * 48, 0)

    for ending in (b"", bytes(100), b"\xff" * 3, event(0, kind=3)):
        assert replays(log + ending) == (43, [True] * 4)
    assert replays(log + event(4)) == (44, [True, True, True, False])
    assert replays(log + event(3) + event(9)) == (45, [True, True, False, True])
    for body, rule in (
        (log + event(1), "tdx.ccel_mismatch"),
        (flipped(log, 65 + 14), "tdx.ccel_mismatch"),
        (log[:-1], "tdx.ccel_format"),
        (b"", "tdx.ccel_format"),
    ):
        assert refused(with_files(part, {"ccel.bin": body}), trust).rules == {rule}


@pytest.mark.parametrize("name", [AZURE_SNP, AZURE_TDX])
def test_no_signed_byte_of_the_paravisors_report_can_be_flipped(name):
    part, trust = warm(name)
    report = part.attachments["hcl-report.bin"]
    used = int.from_bytes(report[8:12], "little")
    hardware = range(32, 1216, 3) if name == AZURE_SNP else ()
    for index in (*range(4), *range(8, 16), *hardware, *range(1216, used)):
        spoiled = with_files(part, {"hcl-report.bin": flipped(report, index, 1 << index % 8)})
        rules = refused(spoiled, trust).rules
        assert index < 1236 or rules == {"azure.claims_binding"}


def test_the_tdreport_inside_the_paravisors_report_is_not_believed():
    part, trust = warm(AZURE_TDX)
    report = part.attachments["hcl-report.bin"]
    emptied = with_files(part, {"hcl-report.bin": report[:32] + bytes(1184) + report[1216:]})
    assert verify(emptied, trust) == verify(part, trust)


@pytest.mark.parametrize(
    ("name", "file", "other", "rule"),
    [
        (AZURE_SNP, "hcl-report.bin", AZURE_TDX, "azure.report_type"),
        (AZURE_TDX, "hcl-report.bin", AZURE_SNP, "azure.report_type"),
        (AZURE_TDX, "hcl-report.bin", "azure/tdx-v4", "azure.claims_binding"),
        (AZURE_SNP, "tpm-signature.bin", AZURE_TDX, "azure.tpm_signature"),
        (AZURE_SNP, "pcrs.json", AZURE_TDX, "azure.pcr_digest"),
        (AZURE_SNP, "vcek.der", "azure/snp-milan-v3", "snp.chain"),
    ],
)
def test_another_vms_file_is_refused(name, file, other, rule):
    part, trust = warm(name)
    assert refused(with_files(part, {file: file_of(other, file)}), trust).rules == {rule}


@pytest.mark.parametrize(
    "file", ["hcl-report.bin", "td-quote.bin", "tpm-signature.bin", "pcrs.json"]
)
def test_a_missing_file_is_named(file):
    part, trust = warm(AZURE_TDX)
    error = refused(with_files(part, {file: None}), trust)
    assert error.rules == {"azure.file_missing"}
    assert file in str(error)


@pytest.mark.parametrize("place", [4, 1220])
def test_an_unknown_paravisor_version_is_named(place):
    part, trust = warm(AZURE_SNP)
    report = bytearray(part.attachments["hcl-report.bin"])
    report[place] = 7
    error = refused(with_files(part, {"hcl-report.bin": bytes(report)}), trust)
    assert (error.rules, error.reasons[0].found) == ({"azure.hcl_version"}, "7")


def test_pcrs_are_those_that_the_quote_signs():
    part, trust = warm(AZURE_SNP)
    pcrs = json.loads(part.attachments["pcrs.json"])["sha256"]

    def with_pcrs(changes):
        return with_files(part, {"pcrs.json": json.dumps({"sha256": pcrs | changes}).encode()})

    unsigned = with_pcrs({"24": "ab" * 32, "4": f"0x{pcrs['4'].upper()}"})
    assert verify(unsigned, trust) == verify(part, trust)
    for index in pcrs:
        assert refused(with_pcrs({index: "ab" * 32}), trust).rules == {"azure.pcr_digest"}
    moved = {"4": pcrs["4"][:-2], "5": pcrs["4"][-2:] + pcrs["5"]}
    assert refused(with_pcrs(moved), trust).rules == {"azure.pcrs_format"}


def test_a_signature_may_be_in_the_tpms_wrapper():
    part, trust = warm(AZURE_SNP)
    wrapped = bytes.fromhex("0014000b0100") + part.attachments["tpm-signature.bin"]
    assert verify(with_files(part, {"tpm-signature.bin": wrapped}), trust) == verify(part, trust)


def test_only_a_nonce_of_32_bytes_can_be_a_binding():
    for start in (b"", b"\0", hashlib.sha256().digest()):
        nonces = {start.ljust(size, b"\0")[:size] for size in range(51)}
        padded = {nonce: padded_nonce(nonce) for nonce in nonces}
        assert len(set(padded.values())) == len(nonces)
        assert {len(each) for each in padded.values()} == {64}
        assert [len(nonce) for nonce, each in padded.items() if not any(each[32:])] == [32]
    verified = verify(*case("azure/tdx-v4"))
    assert verified.nonce == b"challenge".ljust(63, b"\0") + b"\x89"


def test_the_ak_certificate_counts_only_if_all_of_it_holds():
    part, trust = warm(AZURE_TDX)
    assert verify(part, trust).claims()["ak_certified"]
    (leaf,) = split(part.attachments["ak-cert.pem"])
    other_vm, _ = case("azure/tdx-v4")
    certificates = {name: body for name, body in part.attachments.items() if "ak-" in name}
    for spoiled, now, cause in (
        (with_files(part, {"ak-cert.pem": flipped(leaf, -1)}), trust.now, "does not hold"),
        (with_files(part, {"ak-chain.pem": None}), trust.now, "does not hold"),
        (with_files(part, {"ak-root.pem": None, "ak-chain.pem": None}), trust.now, "its root"),
        (with_files(other_vm, certificates), trust.now, "for this attestation key"),
        (part, trust.now + timedelta(days=366), "expired"),
    ):
        verified = verify(spoiled, replace(trust, now=now))
        assert not verified.claims()["ak_certified"]
        assert cause in verified.ak_uncertified.message


@pytest.mark.parametrize("name", [LOGGED, AZURE_SNP, AZURE_TDX])
@settings(max_examples=100)
@given(random=st.randoms(use_true_random=False), junk=st.binary(max_size=12))
def test_garbling_is_refused_or_changes_nothing_signed(name, random, junk):
    part, trust = case(name)
    file = random.choice(["", *sorted(f for f in part.attachments if not f.startswith("ak-"))])
    body = part.attachments.get(file, part.report)
    start = random.randrange(min(len(body), 20_000))
    garbled = body[:start] + junk + body[random.choice([start, start + len(junk), len(body)]) :]
    spoiled = with_files(part, {file: garbled}) if file else replace(part, report=garbled)
    try:
        claims = verify(spoiled, trust).claims()
    except NotGenuine as error:
        lines = list(map(str, error.reasons))
    else:
        lines, whole = [], verify(part, trust).claims()
        assert all(claims[key] == whole[key] for key in whole if not key.startswith("ccel"))
    assert all(len(line) < 500 for line in lines)
