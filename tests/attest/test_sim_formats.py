"""The simulator's bytes have the structure of recorded hardware's."""

import base64
import re
from itertools import pairwise

import pytest
from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.utils import CryptographyDeprecationWarning
from cryptography.x509 import ocsp
from lxml import etree

from keyvouch_attest.nvidia.report import parse_report
from keyvouch_attest.sim import SimulatedMachine
from tests.shared import shared


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return SimulatedMachine.create(tmp_path_factory.mktemp("sim"), gpus=1)


def real(case):
    folder = shared(f"evidence/{case}")
    files = (path for path in folder.rglob("*.*") if path.name != "case.json")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def gpu_files(machine):
    part = machine.report_devices(bytes(32))[-1]
    return {"report.bin": part.report, **part.attachments}


def shape(certificate):
    algorithm = asn1.decode_der(list[asn1.TLV], certificate.tbs_certificate_bytes)[2]
    decisive = (x509.KeyUsage, x509.BasicConstraints)
    return {
        "subject": [
            each.value if each.oid == x509.NameOID.COMMON_NAME else each.oid
            for each in certificate.subject
        ],
        "algorithm": asn1.encode_der(algorithm),
        "key size": certificate.public_key().key_size,
        "extensions": {
            each.oid: (each.critical, isinstance(each.value, decisive) and each.value)
            for each in certificate.extensions
        },
    }


def chain_shapes(files):
    return list(map(shape, x509.load_pem_x509_certificates(files["chain.pem"])))


def vendor_sizes(certificate):
    extensions = (each.value for each in certificate.extensions)
    unknown = (each for each in extensions if isinstance(each, x509.UnrecognizedExtension))
    return {each.oid.dotted_string: len(each.value) for each in unknown}


@pytest.mark.parametrize(
    ("case", "product", "key"),
    [
        ("milan-v3", "Milan", "vcek"),
        ("milan-v3-vlek", "Milan", "vlek"),
        ("genoa-v5", "Genoa", "vcek"),
        ("turin-v5", "Turin", "vcek"),
    ],
)
def test_amd_certificates(machine, case, product, key):
    theirs = real(f"snp/{case}")
    part = machine.changed(product=product, signing_key=key).report_cpu(bytes(64))
    ours = {"report.bin": part.report, **part.attachments}
    assert ours.keys() == theirs.keys()
    assert chain_shapes(ours) == chain_shapes(theirs)
    with pytest.warns(CryptographyDeprecationWarning, match="serial"):
        our_leaf = x509.load_der_x509_certificate(ours[f"{key}.der"])
    with pytest.warns(CryptographyDeprecationWarning, match="serial"):
        their_leaf = x509.load_der_x509_certificate(theirs[f"{key}.der"])
    # Newer leaves no longer spell out the default in their algorithm.
    assert shape(our_leaf) | {"algorithm": ""} == shape(their_leaf) | {"algorithm": ""}
    provider = {"1.3.6.1.4.1.3704.1.5": 0}
    assert vendor_sizes(our_leaf) | provider == vendor_sizes(their_leaf) | provider
    lists = [x509.load_der_x509_crl(files["crl.der"]) for files in (ours, theirs)]
    assert len({tuple(each.oid for each in crl.extensions) for crl in lists}) == 1


def test_certificate_table(machine):
    ours = machine.changed(certificate_table=True).report_cpu(bytes(64)).attachments["auxblob.bin"]
    theirs = real("snp/genoa-v3-cert-table")["auxblob.bin"]
    for start in (0, 24, 48):
        assert ours[start : start + 16] == theirs[start : start + 16]
    assert ours[72:123] == theirs[72:123] == bytes(24) + b"-----BEGIN CERTIFICATE-----"


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("h100-580-trailing-byte", {"gpu": "hopper"}),
        ("b200-mpt-gpu0", {"gpu": "blackwell", "gpus": 8}),
        ("h200-ppcie-switch0", {"gpu_mode": "ppcie"}),
    ],
)
def test_device_report_and_chain(machine, case, settings):
    def layout(files):
        report = parse_report(files["report.bin"])
        leaf = x509.load_pem_x509_certificates(files["chain.pem"])[0]
        fields = [(field, len(value)) for field, value in report.fields.items()]
        return list(report.measurements()), fields, len(report.signed), vendor_sizes(leaf)

    ours, theirs = gpu_files(machine.changed(**settings)), real(f"nvidia/{case}")
    assert layout(ours) == layout(theirs)
    assert chain_shapes(ours) == chain_shapes(theirs)
    for subject, issuer in pairwise(x509.load_pem_x509_certificates(ours["chain.pem"])):
        subject.verify_directly_issued_by(issuer)


def test_protected_pcie_fields(machine):
    part = machine.changed(gpu_mode="ppcie").report_devices(bytes(32))[0]
    ours = parse_report(part.report).fields
    theirs = parse_report(real("nvidia/h200-ppcie-gpu0")["report.bin"]).fields
    assert [each for each in ours if each not in (34, 36)] == list(theirs)  # an older driver's
    assert (ours[21], len(ours[22])) == (theirs[21], len(theirs[22]))


@pytest.mark.parametrize(
    ("case", "name", "mode"),
    [
        ("h100-550-full", "driver-rim.xml", "spt"),
        ("h100-550-full", "vbios-rim.xml", "spt"),
        ("switch-full", "vbios-rim.xml", "ppcie"),
    ],
)
def test_rim(machine, case, name, mode):
    def structure(document):
        root = etree.fromstring(document)
        ders = [base64.b64decode(each.text) for each in root.iter("{*}X509Certificate")]
        return {
            "elements": [each.tag for each in root.iter()],
            "attributes": {(each.tag, key) for each in root.iter() for key in each.attrib},
            "algorithms": root.xpath("//@Algorithm"),
            "active": root.xpath("//*[@active='True']/@index"),
            "chain": [shape(x509.load_der_x509_certificate(der)) for der in ders],
            "kinds of date": [re.findall(rb"(\x17\x0d|\x18\x0f)\d+Z", der) for der in ders],
        }

    ours, theirs = gpu_files(machine.changed(gpu_mode=mode))[name], real(f"nvidia/{case}")[name]
    assert structure(ours) == structure(theirs)
    assert len(ours) == pytest.approx(len(theirs), rel=0.05)


def test_ocsp(machine):
    def structure(der):
        response = ocsp.load_der_ocsp_response(der)
        (responder,) = response.certificates
        return (
            response.hash_algorithm.name,
            response.signature_algorithm_oid,
            response.next_update_utc - response.this_update_utc,
            response.responder_key_hash
            == x509.SubjectKeyIdentifier.from_public_key(responder.public_key()).digest,
            # Only some of NVIDIA's responders have this extension.
            shape(responder)["extensions"] | {x509.OCSPNoCheck.oid: None},
        )

    ours, theirs = gpu_files(machine), real("nvidia/h100-550-full")
    assert ours.keys() == theirs.keys()
    # The responder of NVIDIA's device root has a profile of its own; ours all share the usual one.
    names = [name for name in ours if name.startswith("ocsp/") and "identity" not in name]
    assert [structure(ours[name]) for name in names] == [structure(theirs[name]) for name in names]
