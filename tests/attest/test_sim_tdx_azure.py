"""Simulated TDX and Azure evidence, before outside tools and beside recorded hardware's."""

import base64
import hashlib
import json
import re
import shutil
import struct
import subprocess
from datetime import UTC, datetime

import dcap_qvl
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.attest.test_sim_formats import real, shape, vendor_sizes
from tests.shared import require

NOW = datetime(2027, 3, 4, 5, 6, 7, tzinfo=UTC)
BINDING = bytes(range(64))


@pytest.fixture(scope="module")
def machine(keyvouch_session):
    return keyvouch_session.machine.changed(tee="tdx", gpus=0).at(NOW)


def files_of(machine):
    part = machine.report_cpu(BINDING)
    assert part.kind == machine.tee
    return {"quote.bin" if part.kind == "tdx" else "tpm-quote.bin": part.report, **part.attachments}


def pck_chain(quote):
    return x509.load_pem_x509_certificates(quote[quote.index(b"-----BEGIN") :])


def dcap_verdict(files):
    def signed(name):
        text, signature = re.fullmatch(
            r'{"\w+":(.*),"signature":"(\w+)"}', files[name].decode()
        ).groups()
        return files["tcb-signing-chain.pem"].decode(), text, bytes.fromhex(signature)

    quote = files.get("quote.bin") or files["td-quote.bin"]
    _, ca, root = pck_chain(quote)
    collateral = dcap_qvl.QuoteCollateralV3(
        (ca.public_bytes(Encoding.PEM) + root.public_bytes(Encoding.PEM)).decode(),
        files["root-crl.der"],
        files["pck-crl.der"],
        *signed("tcb-info.json"),
        *signed("qe-identity.json"),
    )
    root = root.public_bytes(Encoding.DER)
    result = dcap_qvl.verify_with_root_ca(quote, collateral, root, int(NOW.timestamp()))
    return result.status, result.advisory_ids


@pytest.mark.parametrize("version", [4, 5])
def test_dcap_qvl_parses_and_accepts_quotes(machine, version):
    machine = machine.changed(quote_version=version, measurement=b"m" * 48)
    files = files_of(machine)
    quote = dcap_qvl.parse_quote(files["quote.bin"])
    assert (quote.is_tdx(), quote.header.version) == (True, version)
    assert (quote.report.report_data, quote.report.mr_td) == (BINDING, b"m" * 48)
    assert quote.fmspc().lower() == json.loads(files["tcb-info.json"])["tcbInfo"]["fmspc"]
    assert dcap_verdict(files) == ("UpToDate", [])
    assert dcap_verdict(files_of(machine.changed(tee="azure-tdx"))) == ("UpToDate", [])


@pytest.mark.parametrize(
    ("fault", "status", "advisories"),
    [
        ("sw-hardening-needed", "SWHardeningNeeded", [1]),
        ("configuration-needed", "ConfigurationNeeded", [2]),
        ("configuration-and-sw-hardening-needed", "ConfigurationAndSWHardeningNeeded", [1, 2]),
        ("old-firmware", "OutOfDate", [3]),
        ("old-firmware-configuration-needed", "OutOfDateConfigurationNeeded", [2, 3]),
        ("old-tdx-module", "OutOfDate", [5]),
        ("old-qe", "OutOfDate", [6]),
    ],
)
def test_dcap_qvl_gives_the_intended_status(machine, fault, status, advisories):
    expected = status, [f"INTEL-SA-9000{number}" for number in advisories]
    assert dcap_verdict(files_of(machine.spoiled(fault))) == expected


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("bad-cpu-signature", "ISV enclave report signature is invalid"),
        ("bad-qe-signature", "Signature is invalid for qe_report"),
        ("unbound-attestation-key", "QE report hash mismatch"),
        ("wrong-qe", "QE MRSIGNER mismatch"),
        ("debug-qe", "(?s)QE report.*Debug mode"),
        ("wrong-tdx-module", "TDX module MRSIGNER mismatch"),
        ("debug", "failed: Debug mode"),
        ("unknown-tcb", "No matching TCB level"),
        ("revoked-tcb", "TCB status is invalid: Revoked"),
        ("revoked-pck", "CertRevoked"),
        ("revoked-pck-ca", "CertRevoked"),
        ("expired-pck", "CertExpired"),
        ("forged-tcb-info", "Signature is invalid for tcb_info"),
        ("stale-tcb-info", "TCBInfo expired"),
        ("swapped-tcb-info", "Fmspc mismatch"),
        ("forged-qe-identity", "Signature is invalid for qe_identity"),
        ("swapped-qe-identity", "Unsupported QE Identity id"),
    ],
)
def test_dcap_qvl_refuses_for_the_intended_cause(machine, fault, cause):
    assert dcap_verdict(files_of(machine)) == ("UpToDate", [])
    with pytest.raises(ValueError, match=cause):
        dcap_verdict(files_of(machine.spoiled(fault)))


def outline(value):
    """JSON without its values. Of a list, the last item speaks, which has the most keys."""
    if isinstance(value, dict):
        return [(key, outline(item)) for key, item in value.items()]
    if isinstance(value, list):
        return outline(value[-1])
    is_hex = isinstance(value, str) and re.fullmatch("[0-9a-fA-F]+", value)
    return len(value) if is_hex else type(value)


@pytest.mark.parametrize(("case", "version"), [("v4-uptodate", 4), ("v5-td15-uptodate", 5)])
def test_quote_and_certificates(machine, case, version):
    def structure(files):
        quote = files["quote.bin"]
        chain = pck_chain(quote) + x509.load_pem_x509_certificates(files["tcb-signing-chain.pem"])
        lists = [x509.load_der_x509_crl(files[name]) for name in ("pck-crl.der", "root-crl.der")]
        return {
            "header": quote[:28] + (quote[48:54] if version == 5 else b""),
            "chain's place": quote.index(b"-----BEGIN"),
            "certificates": [(shape(each), vendor_sizes(each)) for each in chain],
            "lists": [{each.oid for each in crl.extensions} for crl in lists],
        }

    ours, theirs = files_of(machine.changed(quote_version=version)), real(f"tdx/{case}")
    assert structure(ours) == structure(theirs)


def test_intels_documents_and_the_event_log(machine):
    ours, theirs = files_of(machine), real("tdx/v4-gcp-ccel")
    assert ours.keys() == theirs.keys()
    assert ours["ccel.bin"][:65] == theirs["ccel.bin"][:65]
    theirs = real("tdx/v5-td15-uptodate")
    assert outline(json.loads(ours["tcb-info.json"])) == outline(
        json.loads(theirs["tcb-info.json"])
    )
    identities = [json.loads(files["qe-identity.json"]) for files in (ours, theirs)]
    del identities[0]["enclaveIdentity"]["tcbLevels"][1:]  # Intel lists only the current one
    assert outline(identities[0]) == outline(identities[1])


def test_only_the_signatures_of_a_quote_change(machine):
    first, second = (files_of(each) for each in (machine, machine.at(NOW.replace(hour=23))))
    assert {name for name in first if first[name] != second[name]} == {"quote.bin"}
    qe_signature = 632 + 138 + 384
    for files in (first, second):
        files["quote.bin"] = (
            files["quote.bin"][:qe_signature] + files["quote.bin"][qe_signature + 64 :]
        )
    assert first == second


def runtime_claims(files):
    report = files["hcl-report.bin"]
    return report[1236 : 1236 + struct.unpack_from("<I", report, 1232)[0]]


def checkquote(files, nonce, folder):
    require(shutil.which("tpm2_checkquote"), "tpm2_checkquote")
    modulus = base64.urlsafe_b64decode(json.loads(runtime_claims(files))["keys"][0]["n"] + "==")
    key = rsa.RSAPublicNumbers(65537, int.from_bytes(modulus)).public_key()
    pcrs = json.loads(files["pcrs.json"])["sha256"]
    inputs = {
        "public": key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo),
        "message": files["tpm-quote.bin"],
        "signature": bytes.fromhex("0014000b0100") + files["tpm-signature.bin"],
        "pcr": serialised_pcrs([bytes.fromhex(value) for value in pcrs.values()]),
    }
    for name, body in inputs.items():
        (folder / name).write_bytes(body)
    options = [f"--{name}={folder / name}" for name in inputs]
    command = ["tpm2_checkquote", "--hash-algorithm=sha256", f"--qualification={nonce.hex()}"]
    return subprocess.run([*command, *options], capture_output=True, text=True, check=False)


def serialised_pcrs(values):
    """As tpm2_quote saves them: a TPML_PCR_SELECTION, then a TPML_DIGEST for each eight."""
    selection = struct.pack("<IHB4s", 1, 0x0B, 3, b"\xff" * 3).ljust(132, b"\0")
    digests = [struct.pack("<H64s", 32, value) for value in values]
    lists = (struct.pack("<I", 8) + b"".join(digests[at : at + 8]) for at in (0, 8, 16))
    return selection + struct.pack("<I", 3) + b"".join(lists)


@pytest.mark.parametrize("tee", ["azure-snp", "azure-tdx"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("bad-quote-signature", "Error validating signed message"),
        ("quote-from-other-vm", "Error validating signed message"),
        ("wrong-report-data", "Error validating nonce"),
        ("pcr-digest-mismatch", "PCR values failed to match"),
    ],
)
def test_tpm2_checkquote_accepts_only_healthy_quotes(machine, tee, fault, cause, tmp_path):
    machine = machine.changed(tee=tee)
    control = checkquote(files_of(machine), BINDING[:32], tmp_path)
    assert (control.returncode, control.stderr) == (0, "")
    refusal = checkquote(files_of(machine.spoiled(fault)), BINDING[:32], tmp_path)
    assert refusal.returncode
    assert cause in refusal.stderr


@pytest.mark.parametrize(
    ("case", "tee", "report_data"),
    [("snp-genoa-v3", "azure-snp", 32 + 0x50), ("tdx-v4-collateral", "azure-tdx", 32 + 128)],
)
def test_paravisor_report_and_tpm_quote(machine, case, tee, report_data):
    def structure(files):
        report, quote, claims = (
            files["hcl-report.bin"],
            files["tpm-quote.bin"],
            runtime_claims(files),
        )
        assert report[report_data : report_data + 64] == hashlib.sha256(claims).digest() + bytes(32)
        assert struct.unpack_from("<I", report, 8) == (1236 + len(claims),)
        assert struct.unpack_from("<I", report, 1216) == (20 + len(claims),)
        values = json.loads(claims)
        values["vm-configuration"].pop("filtered-vpci-devices-allowed", None)  # on some hosts
        return {
            "report": (len(report), report[:8], report[12:32], report[1220:1232]),
            "keys": [key | {"n": len(key["n"])} for key in values["keys"]],
            "configuration": {key: type(item) for key, item in values["vm-configuration"].items()},
            "user data": len(values["user-data"]),
            "quote": (quote[:10], len(quote) - quote[43], quote[-53:-32]),
            "signature": len(files["tpm-signature.bin"]),
            "pcrs": outline(json.loads(files["pcrs.json"])),
        }

    ours, theirs = files_of(machine.changed(tee=tee)), real(f"azure/{case}")
    assert structure(ours) == structure(theirs)
    if tee == "azure-snp":
        assert ours.keys() == theirs.keys()


def test_the_embedded_tdreport_agrees_with_the_quote(machine):
    for files in (files_of(machine.changed(tee="azure-tdx")), real("azure/tdx-v4-collateral")):
        report, body = files["hcl-report.bin"][32:1216], files["td-quote.bin"][48:632]
        assert report[264:384] + report[512:912] + report[128:192] == body
        digests = (hashlib.sha384(part).digest() for part in (report[256:495], report[512:1024]))
        assert report[32:128] == b"".join(digests)
        assert body[328:520] == bytes(4 * 48)  # the RTMRs
