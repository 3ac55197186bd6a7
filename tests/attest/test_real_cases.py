import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyvouch_attest.evidence import NotGenuine, Part
from keyvouch_attest.verifier import clear_caches, verify
from tests.recorded import answer, case, flipped, kept, refused, storing, with_files
from tests.shared import SHARED, shared

CASES = sorted(
    f"{vendor}/{path.parent.name}"
    for vendor in ("snp", "nvidia")
    for path in (SHARED / "evidence" / vendor).glob("*/case.json")
)
REFUSALS = {
    "snp/bad-genoa-revoked-ask": {"snp.revoked"},
    "snp/bad-genoa-vcek-other-tcb": {"snp.tcb_mismatch", "snp.report_signature"},
    "snp/bad-milan-edited-vcek": {"snp.chain"},
    "nvidia/bad-b200-rim-debug-root": {"nvidia.rim_untrusted_root"},
    "nvidia/bad-gpu-signature": {"nvidia.report_signature"},
    "nvidia/bad-switch-rim-edited": {"nvidia.rim_signature"},
    "nvidia/bad-switch-signature": {"nvidia.report_signature"},
}
COMPLETE = ["snp/genoa-v3-cert-table", "nvidia/h100-550-full", "nvidia/switch-full"]


def test_every_case_is_found():
    shared("evidence")
    assert len(CASES) >= 13 + 34


@pytest.mark.parametrize("name", CASES)
def test_verdict_and_claims(name):
    expected = answer(name)
    if expected["genuine"]:
        claims = verify(*case(name)).claims()
        assert claims["simulated"] is False
    else:
        error = refused(*case(name))
        assert error.rules == REFUSALS[name]
        claims = error.claims
    assert {claim: claims[claim] for claim in expected["claims"]} == expected["claims"]


@pytest.mark.parametrize("name", [*COMPLETE, "nvidia/h100-535-vbios-reissued"])
def test_returned_collateral_alone_gives_the_same_result(name):
    part, trust = case(name)
    first = verify(part, trust)
    collateral = [file for file in part.attachments if "rim" in file or "ocsp" in file]
    bare = with_files(part, dict.fromkeys([*collateral, "crl.der"]))
    assert verify(bare, trust) != first
    assert verify(bare, storing(trust, *kept(first))) == first
    assert verify(part, storing(trust, *kept(first))) == first


@pytest.mark.parametrize(
    "name", ["snp/turin-v5", "nvidia/h100-580-trailing-byte", "nvidia/h200-ppcie-switch0"]
)
def test_no_byte_of_a_report_can_be_flipped(name):
    part, trust = case(name)
    verify(part, trust)
    for index in range(len(part.report)):
        spoiled = replace(part, report=flipped(part.report, index, 1 << index % 8))
        assert refused(spoiled, trust).reasons


@pytest.mark.parametrize("name", COMPLETE)
def test_a_report_cannot_be_cut_or_extended(name):
    part, trust = case(name)
    reports = [part.report[:size] for size in range(0, len(part.report), 7)]
    for report in (*reports, part.report[:-1], part.report + b"\1", part.report + bytes(8192)):
        assert refused(replace(part, report=report), trust).rules == {f"{part.kind}.report_format"}


@pytest.mark.parametrize("name", COMPLETE)
@settings(max_examples=100)
@given(random=st.randoms(use_true_random=False), junk=st.binary(max_size=12))
def test_garbling_is_refused_or_changes_nothing(name, random, junk):
    """Some bytes are signed by nobody, such as white space in PEM."""
    part, trust = case(name)
    file = random.choice(sorted(part.attachments))
    body = part.attachments[file]
    start = random.randrange(len(body))
    end = random.choice([start, start + len(junk), len(body)])
    try:
        verified = verify(with_files(part, {file: body[:start] + junk + body[end:]}), trust)
    except NotGenuine as error:
        lines = list(map(str, error.reasons))
    else:
        lines = []
        assert verified.claims() == verify(part, trust).claims()
    assert all(len(line) < 500 for line in lines)


def test_unknown_and_oversized_input_is_refused_by_name():
    part, trust = case("nvidia/h100-550-full")
    error = refused(Part("sgx" * 1000, part.report, {}), trust)
    assert error.rules == {"evidence.unknown_kind"}
    assert "sgx" in str(error)
    assert len(str(error)) < 300
    for name in ("crl.der", "ocsp/../x.der", "ocsp/a\0.der"):
        assert refused(with_files(part, {name: b""}), trust).rules == {
            "evidence.unknown_attachment"
        }
    many = {f"ocsp/{number}.der": part.attachments["ocsp/rim-l2.der"] for number in range(40)}
    for files in (many, {"vbios-rim.xml": os.urandom(1 << 20)}):
        assert refused(with_files(part, files), trust).rules == {"evidence.too_large"}


def test_threads_agree_while_the_caches_fill_and_empty():
    cases = [case(name) for name in COMPLETE]
    expected = [verify(*each) for each in cases]

    def work(number):
        if number % 5 == 0:
            clear_caches()
        return verify(*cases[number % 3]) == expected[number % 3]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(60)))
