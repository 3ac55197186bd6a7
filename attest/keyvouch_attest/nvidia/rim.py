"""Reference integrity manifests: signed SWID tags that list a firmware's right measurements."""

import base64
from dataclasses import dataclass
from datetime import datetime

from cryptography import x509
from lxml import etree
from signxml import (  # type: ignore[attr-defined]
    DigestAlgorithm,
    SignatureConfiguration,
    SignatureMethod,
    XMLVerifier,
)
from signxml.exceptions import InvalidSignature

from keyvouch_attest.framing import sha256
from keyvouch_attest.nvidia.ocsp import Subject, subjects
from keyvouch_attest.pki.cache import SHARED, Cache
from keyvouch_attest.pki.certificates import Certificate, Role, Validity
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import clipped, parsing, refusal

RIM_ROOT = "dec1dc316477aa851eebdf51327ae9f864bc8d89254657ed1e7eb9168af1e1a3"
RIM = "nvidia-rim"

_ROLE = Role("nvidia.rim_", "a RIM's certificate chain", pinned={RIM_ROOT})
_RULE = "nvidia.rim_signature"
_SWID = "{http://standards.iso.org/iso/19770/-2/2015/schema.xsd}"
_DS = "{http://www.w3.org/2000/09/xmldsig#}"
_HASH = "{http://www.w3.org/2001/04/xmlenc#sha384}Hash"
_MOST_CERTIFICATES, _MOST_ELEMENTS, _MOST_NAMESPACES, _MOST_ATTRIBUTES = 6, 512, 16, 128


@dataclass(frozen=True, slots=True)
class Rim:
    root: str
    content: bytes  # digest of what was signed, and by whom
    slot: str
    product: str
    version: str
    references: dict[int, tuple[bytes, ...]]  # the active indexes, from 0, and their alternatives
    issued_at: datetime  # of its signer: a RIM bears no date
    validity: Validity
    subjects: tuple[Subject, ...]


_rims: Cache[Rim] = Cache(SHARED)


def rim_slot(root: str, product: str, version: str) -> str:
    """A RIM does not state its id, nor its board: product and version are all that it signs."""
    return f"{RIM}/{root}/{product}/{version}"


def verify_rim(body: bytes, inquiry: Inquiry) -> Rim:
    key = sha256(body)
    rim = _rims.get(key)
    if rim is None:
        with parsing(_RULE, "a RIM"):
            rim = _verify(body, inquiry)
        _rims.put(key, rim.content, rim)
    _ROLE.check_root(rim.root, inquiry)
    _ROLE.check_dates(rim.validity, inquiry)
    return rim


def _verify(body: bytes, inquiry: Inquiry) -> Rim:
    parser = etree.XMLParser(resolve_entities=False)
    signature = _only_signature(etree.fromstring(body, parser))
    elements = signature.findall(f"{_DS}KeyInfo/{_DS}X509Data/{_DS}X509Certificate")
    if not 2 <= len(elements) <= _MOST_CERTIFICATES:
        raise refusal(_ROLE.rule, f"{_ROLE.what} is too short or too long", len(elements))
    ders = [base64.b64decode(element.text or "") for element in elements]
    chain = _ROLE.shared_chain(ders, inquiry)
    _ROLE.check_signer(chain)
    expected = SignatureConfiguration(
        location="./",
        signature_methods=frozenset({SignatureMethod.ECDSA_SHA384}),
        digest_algorithms=frozenset({DigestAlgorithm.SHA384}),
        verification_time=chain[0].validity.start,  # the real time is checked on every use
    )
    try:
        result = XMLVerifier().verify(
            body,
            x509_cert=x509.load_der_x509_certificate(ders[0]),
            expect_config=expected,
            parser=parser,
            validate_schema=False,  # of the signature's shape, which _only_signature has fixed
        )
    except InvalidSignature:
        raise refusal(_RULE, "a RIM's signature does not match its contents") from None
    if isinstance(result, list) or result.signed_xml is None:
        raise refusal(_RULE, "a RIM's signature does not cover the document")
    return _read(result.signed_xml, sha256(result.signed_data + chain[0].content), chain)


def _only_signature(document: etree._Element) -> etree._Element:
    if document.getroottree().docinfo.doctype:
        raise refusal(_RULE, "a RIM has a DTD")
    # Canonicalisation comes before any signature check, and is worse than linear in all three.
    for count, element in enumerate(document.iter(etree.Element)):
        if (
            count > _MOST_ELEMENTS
            or len(element.nsmap) > _MOST_NAMESPACES
            or len(element.attrib) > _MOST_ATTRIBUTES
        ):
            raise refusal(_RULE, "a RIM has too many elements, namespaces or attributes")
    signatures = list(document.iter(f"{_DS}Signature"))
    covered = [reference.get("URI") for reference in document.iter(f"{_DS}Reference")]
    if len(signatures) != 1 or covered != [""]:
        raise refusal(_RULE, "a RIM does not have one signature over the whole document")
    return signatures[0]


def _read(signed: etree._Element, content: bytes, chain: list[Certificate]) -> Rim:
    (meta,) = signed.findall(f"{_SWID}Meta")
    product = clipped(meta.attrib["product"]).upper()
    version = clipped(meta.attrib["colloquialVersion"]).upper()
    references = {}
    for resource in signed.iterfind(f"{_SWID}Payload/{_SWID}Resource"):
        active = {"true": True, "false": False}[resource.attrib["active"].lower()]
        if active:
            index = int(resource.attrib["index"])
            if index in references:
                raise refusal(_RULE, "a RIM repeats an index", index)
            references[index] = tuple(
                bytes.fromhex(resource.attrib[f"{_HASH}{number}"])
                for number in range(int(resource.attrib["alternatives"]))
            )
    root = chain[0].root
    return Rim(
        root=root,
        content=content,
        slot=rim_slot(root, product, version),
        product=product,
        version=version,
        references=references,
        issued_at=chain[0].validity.start,
        validity=Validity.common(chain),
        subjects=subjects(chain),
    )
