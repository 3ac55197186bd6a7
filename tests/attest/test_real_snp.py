import base64
import struct
from dataclasses import replace
from uuid import UUID

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from keyvouch_attest.verifier import verify
from tests.recorded import at, case, flipped, kept, not_made, refused, storing, with_files
from tests.shared import shared

VCEK, ASK = "63da758d-e664-4564-adc5-f4b93be8accd", "4ab7b379-bbac-4fe4-a02f-05aef327c782"
ARK, CRL = "c0b406a4-a803-4952-9743-3fb6014cd0ae", "92f81bc3-5811-4d3d-97ff-d19f88dc67ea"


def amd(name):
    return shared(f"evidence/snp/amd-ca/{name}").read_bytes()


def ders(chain):
    return [each.public_bytes(Encoding.DER) for each in x509.load_pem_x509_certificates(chain)]


def pem(der):
    return b"-----BEGIN CERTIFICATE-----\n%s-----END CERTIFICATE-----\n" % base64.encodebytes(der)


def table(entries):
    head, offset = b"", 24 * (len(entries) + 1)
    for guid, body in entries.items():
        head += UUID(guid).bytes + struct.pack("<II", offset, len(body))
        offset += len(body)
    return head + bytes(24) + b"".join(entries.values()) + bytes(100)


def test_facts_for_policy():
    verified = verify(*case("snp/turin-v5"))
    assert (verified.identity, verified.unchecked) == (verified.report.chip_id.hex(), ())
    assert verified.nonce == verified.report.report_data
    assert verified.report.cpuid == (26, 2, 1)
    assert verify(*case("snp/milan-v3-vlek")).identity == ""


def test_certificates_as_people_save_them():
    part, trust = case("snp/genoa-v5")
    ask, ark = ders(part.attachments["chain.pem"])
    windows = b"\xef\xbb\xbf" + pem(part.attachments["vcek.der"]).replace(b"\n", b"\r\n")
    for files in (
        {"vcek.der": windows},
        {"chain.pem": ask + ark},
        {"chain.pem": b"AMD's root:\n" + pem(ark) + b"\n\n" + pem(ask)},
        {"auxblob.bin": b""},
        {"auxblob.bin": bytes(4096)},
    ):
        assert verify(with_files(part, files), trust) == verify(part, trust)


def test_the_hosts_table_is_enough_for_what_it_holds():
    part, trust = case("snp/genoa-v3-cert-table")
    files, expected = part.attachments, verify(part, trust)
    assert verify(with_files(part, {"vcek.der": None, "chain.pem": None}), trust) == expected
    ask, ark = ders(files["chain.pem"])
    stranger = "11111111-2222-3333-4444-555555555555"
    entries = {stranger: b"?", VCEK: files["vcek.der"], ASK: ask, ARK: ark, CRL: files["crl.der"]}
    assert verify(replace(part, attachments={"auxblob.bin": table(entries)}), trust) == expected
    unfilled = table({VCEK: b"", ASK: b""})
    assert verify(with_files(part, {"auxblob.bin": unfilled}), trust) == expected
    leaf_only = {"auxblob.bin": table({VCEK: files["vcek.der"]}), "vcek.der": None}
    assert verify(with_files(part, leaf_only), trust) == expected
    error = refused(with_files(part, {**leaf_only, "chain.pem": None}), trust)
    assert error.rules == {"snp.certificate_missing"}


def test_a_table_beside_good_files_must_verify_too():
    part, trust = case("snp/genoa-v5")
    other_chips = case("snp/genoa-v5-model-a0")[0].attachments["vcek.der"]
    assert verify(with_files(part, {"auxblob.bin": table({VCEK: other_chips})}), trust).identity
    forged = table({VCEK: flipped(other_chips, 600)})
    assert refused(with_files(part, {"auxblob.bin": forged}), trust).rules == {"snp.chain"}
    cut = with_files(part, {"auxblob.bin": forged[:500]})
    assert refused(cut, trust).rules == {"snp.certificate_table"}


@pytest.mark.parametrize(
    ("file", "rules"),
    [
        ("vcek.der", {"snp.chain"}),
        ("crl.der", {"snp.crl_signature"}),
        ("chain.pem", {"snp.chain", "snp.untrusted_root", "snp.certificate_missing"}),
    ],
)
def test_altered_collateral(file, rules):
    part, trust = case("snp/genoa-v5")
    body = part.attachments[file]
    body = b"".join(ders(body)) if file == "chain.pem" else body
    verify(with_files(part, {file: body}), trust)
    for index in range(0, len(body), 5):
        assert refused(with_files(part, {file: flipped(body, index)}), trust).rules <= rules


def test_swapped_collateral():
    part, trust = case("snp/milan-v3")
    swaps = [
        ({"crl.der": amd("genoa-crl.der")}, "snp.crl_signature"),
        ({"chain.pem": amd("milan-vlek-chain.pem")}, "snp.chain"),
        ({"chain.pem": amd("genoa-vcek-chain.pem"), "crl.der": None}, "snp.chain"),
        ({"vcek.der": case("snp/milan-v2-debug")[0].attachments["vcek.der"]}, "snp.chip_mismatch"),
        ({"vcek.der": None, **case("snp/milan-v3-vlek")[0].attachments}, "snp.expired"),
        (
            {"chain.pem": shared("evidence/nvidia/device-root.pem").read_bytes()},
            "snp.untrusted_root",
        ),
        ({"vcek.der": None}, "snp.certificate_missing"),
    ]
    verify(part, trust)
    for files, rule in swaps:
        assert rule in refused(with_files(part, files), trust).rules


def test_dates_are_checked_even_when_the_chain_is_cached():
    part, trust = case("snp/milan-v3-vlek")
    assert verify(part, trust).unchecked == ()
    assert refused(part, at("2025-12-11T00:00Z")).rules == {"snp.expired"}
    assert refused(part, at("2024-01-01T00:00Z")).rules == {"snp.expired"}


def test_a_missing_stale_or_future_crl_is_a_check_not_made():
    part, trust = case("snp/genoa-v5")
    for verified in (
        verify(with_files(part, {"crl.der": None}), trust),
        verify(part, at("2026-12-10T00:00Z")),
        verify(part, at("2026-10-26T00:00Z")),
    ):
        assert (not_made(verified), verified.collateral) == ({"snp.crl_missing"}, ())


def test_the_current_crl_counts_whoever_has_it():
    part, trust = case("snp/milan-v3")
    ((slot, new),) = kept(verify(part, trust))
    old = case("snp/milan-v3-vlek")[0].attachments["crl.der"]
    for brought, stored in ((old, new), (new, old), (new, b"junk"), (new, amd("genoa-crl.der"))):
        verified = verify(with_files(part, {"crl.der": brought}), storing(trust, (slot, stored)))
        assert (kept(verified), verified.unchecked) == ([(slot, new)], ())


def test_a_stored_revocation_counts_even_when_stale():
    part, trust = case("snp/bad-genoa-revoked-ask")
    (crl,) = refused(part, trust).collateral
    assert (crl.permanent, crl.revokes) == (True, True)
    silent, later = with_files(part, {"crl.der": None}), at("2028-01-01T00:00Z")
    assert "snp.revoked" not in refused(silent, later).rules
    assert refused(silent, storing(later, (crl.slot, crl.body))).rules == {"snp.revoked"}


def test_a_newer_report_version_is_refused_by_name():
    part, trust = case("snp/genoa-v5")
    (reason,) = refused(replace(part, report=b"\6" + part.report[1:]), trust).reasons
    assert (reason.rule, reason.found) == ("snp.report_version", "6")
