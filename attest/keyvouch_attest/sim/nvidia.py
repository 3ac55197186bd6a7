"""NVIDIA's certificate authorities and its OCSP service."""

import hashlib
from datetime import timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import AuthorityInformationAccessOID, ExtendedKeyUsageOID

from keyvouch_attest.sim import pki
from keyvouch_attest.sim.models import BLACKWELL, HOPPER, SWITCH, GpuModel
from keyvouch_attest.sim.pki import Certificate, Party, Window, encode, explicit, sequence, tagged
from keyvouch_attest.sim.spec import Condition

Chain = tuple[Certificate, ...]  # leaf first

ANSWERS = pki.Schedule(every=timedelta(hours=12), lasts=timedelta(hours=24))
RIM_SIGNERS = pki.Schedule(every=timedelta(days=360), lasts=timedelta(days=730))
ORGANISATION = "Keyvouch simulated NVIDIA"

_CA = [pki.constraints(ca=True), pki.SIGNS_CERTIFICATES_AND_CRLS]
_OCSP_SERVICE = x509.AccessDescription(
    AuthorityInformationAccessOID.OCSP, x509.UniformResourceIdentifier("http://ocsp.invalid")
)
_OCSP_LOCATION = pki.extension(x509.AuthorityInformationAccess([_OCSP_SERVICE]))
_REVOCATION_REASONS = {"revoked": 1, "held": 6}  # keyCompromise, certificateHold


def pdi(chip: str) -> bytes:
    return pki.derive(8, "pdi", chip)


@lru_cache(maxsize=64)
def device_root(seed: bytes) -> Certificate:
    root = pki.derived_party(seed, CN="NVIDIA Device Identity CA", O=ORGANISATION)
    return pki.certify_with_key_ids(root, root, _CA)


@lru_cache(maxsize=64)
def device_authorities(seed: bytes, model: GpuModel) -> Chain:
    root, family = device_root(seed), (HOPPER if model is SWITCH else model).family
    identity = pki.certify_with_key_ids(
        pki.derived_party(seed, CN=f"NVIDIA {family} Identity", O=ORGANISATION),
        root.subject,
        [*_CA, pki.crl_location("http://crl.invalid/crl/l1-root.crl"), _OCSP_LOCATION],
    )
    provisioner = pki.certify_with_key_ids(
        _authority(seed, f"NVIDIA {model.family} Provisioner ICA {model.provisioner}"),
        identity.subject,
        [*_CA, pki.crl_location(f"http://crl.invalid/crl/l2-{family.lower()}.crl"), _OCSP_LOCATION],
    )
    return provisioner, identity, root


def device_chain(
    seed: bytes, model: GpuModel, chip: str, key: ec.EllipticCurvePrivateKey, fwid: bytes
) -> Chain:
    """The chain of a device whose firmware `fwid` signs reports with `key`."""
    authorities = device_authorities(seed, model)
    serial = (b"\x50" if model is SWITCH else b"\x41") + pdi(chip)
    rom = pki.ec_party(_device_name(model, serial, "BROM"), pki.derive_key(seed, "rom", chip))
    rom_extensions = [pki.constraints(ca=True), pki.SIGNS_CERTIFICATES]
    if model is BLACKWELL:
        rom_extensions.append(_OCSP_LOCATION)
    ueid = b"\x53" + pki.derive(19, "ueid", chip, fwid)
    firmware = pki.ec_party(_device_name(model, ueid, "FMC LF"), key)
    device = f"NVIDIA:{model.family}:{pki.derive(8, 'device name', chip).hex().upper()}"
    other_name = x509.OtherName(
        x509.ObjectIdentifier("1.3.6.1.4.1.412.274.1"), tagged(0x0C, device.encode())
    )
    firmware_extensions = [
        pki.SIGNS_DATA,
        pki.extension(x509.SubjectAlternativeName([other_name])),
        _fwid_extension(model, firmware, fwid),
    ]
    return (
        pki.certify_with_key_ids(firmware, rom, firmware_extensions, ueid),
        pki.certify_with_key_ids(rom, authorities[0].subject, rom_extensions, serial),
        *authorities,
    )


@lru_cache(maxsize=64)
def rim_root(seed: bytes) -> Certificate:
    root = pki.derived_party(seed, C="US", O=ORGANISATION, CN="NVIDIA CoRIM signing Root CA")
    return pki.certify_with_key_ids(root, root, _CA)


@lru_cache(maxsize=64)
def _rim_authorities(seed: bytes, model: GpuModel) -> Chain:
    """Like NVIDIA's, these two use GeneralizedTime before 2050, against RFC 5280."""
    root = rim_root(seed)
    family = pki.certify_with_key_ids(
        _authority(seed, f"NVIDIA Reference Value {model.product} CA"),
        root.subject,
        [*_CA, pki.crl_location("http://crl.invalid/crl-corim/l1-corim"), _OCSP_LOCATION],
        time=pki.generalized_time,
    )
    issuing = pki.certify_with_key_ids(
        _authority(
            seed, f"NVIDIA Reference Value L3 {model.product} {1 if model is SWITCH else 2:03}"
        ),
        family.subject,
        [pki.constraints(ca=True, path_length=0), pki.SIGNS_CERTIFICATES_AND_CRLS, _OCSP_LOCATION],
        time=pki.generalized_time,
    )
    return issuing, family, root


@lru_cache(maxsize=64)
def rim_signer(
    seed: bytes, model: GpuModel, purpose: str, window: Window
) -> tuple[ec.EllipticCurvePrivateKey, Chain]:
    authorities = _rim_authorities(seed, model)
    key = pki.derive_key(seed, "RIM signer", model.family, purpose, window.start.isoformat())
    common_name = "NVIDIA Reference Value L4 LS10" if model is SWITCH else "HCC RIM L4 Signer"
    name = pki.name(C="US", ST="CA", L="Santa Clara", O=ORGANISATION, CN=common_name)
    extensions = [pki.constraints(ca=False), pki.SIGNS_DATA, _OCSP_LOCATION]
    signer = pki.certify_with_key_ids(
        pki.ec_party(name, key), authorities[0].subject, extensions, window=window
    )
    return key, (signer, *authorities)


def answer(seed: bytes, about: Certificate, window: Window, condition: Condition = "good") -> bytes:
    """An OCSP response from a responder that the certificate's own issuer appointed."""
    status, window = tagged(0x80), window.when(condition)
    if condition in _REVOCATION_REASONS:
        reason = tagged(0x0A, bytes([_REVOCATION_REASONS[condition]]))
        status = explicit(1, pki.generalized_time(window.start), explicit(0, reason))
    responder = _responder(seed, about.issuer, condition == "forged")
    hashes = (hashlib.sha384(part).digest() for part in (about.issuer.name, about.issuer.key_bits))
    issued = pki.generalized_time(window.start)
    single = sequence(
        sequence(pki.SHA384, *map(encode, hashes), encode(about.serial)),
        status,
        issued,
        explicit(0, pki.generalized_time(window.end)),
    )
    body = sequence(explicit(2, encode(responder.subject.key_id)), issued, sequence(single))
    basic = responder.subject.signed(body, explicit(0, sequence(responder.der)))
    response = sequence(pki.oid("1.3.6.1.5.5.7.48.1.1"), encode(basic))
    return sequence(tagged(0x0A, b"\0"), explicit(0, response))


shared_answer = lru_cache(maxsize=256)(answer)  # for certificates that many devices have


@lru_cache(maxsize=256)
def _responder(seed: bytes, issuer: Party, forged: bool) -> Certificate:
    if forged:
        seed = pki.unknown_seed(seed)
        issuer = pki.ec_party(issuer.name, pki.derive_key(seed, issuer.name))
    extensions = [
        pki.constraints(ca=False, critical=False),
        pki.SIGNS_DATA,
        pki.extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.OCSP_SIGNING]), critical=True),
        pki.extension(x509.OCSPNoCheck()),
    ]
    subject = _authority(seed, f"NVIDIA OCSP Responder {issuer.key_id[:4].hex()}")
    return pki.certify_with_key_ids(subject, issuer, extensions)


def _authority(seed: bytes, common_name: str) -> Party:
    return pki.derived_party(seed, CN=common_name, O=ORGANISATION, C="US")


def _device_name(model: GpuModel, serial: bytes, layer: str) -> bytes:
    common_name = f"{model.family} A01 {'FSP' if model is SWITCH else 'GSP'} {layer}"
    return pki.name(SERIAL=serial.hex().upper(), C="US", O=ORGANISATION, CN=common_name)


def _fwid_extension(model: GpuModel, firmware: Party, fwid: bytes) -> bytes:
    def hashed(digest: bytes) -> bytes:
        return sequence(pki.oid(pki.SHA384_OID), encode(digest))

    if model is not BLACKWELL:
        return pki.raw_extension("2.23.133.5.4.1", sequence(encode(1), firmware.spki, hashed(fwid)))
    tcb_info = sequence(
        tagged(0x80, b"NVIDIA"),
        tagged(0x81, f"{model.family} A01 GSP".encode()),
        tagged(0x82, b"01"),  # version
        tagged(0x83, b"\1"),  # SVN
        tagged(0x84, b"\0"),  # layer
        tagged(0x85, b"\0"),  # index
        explicit(6, hashed(fwid), hashed(bytes(len(fwid)))),
        tagged(0x87, bytes.fromhex("0080000001")),  # the flags of a production part
        tagged(0x88, b"\xc0"),  # vendor information
        tagged(0x89, b"\0"),  # type
    )
    return pki.raw_extension("2.23.133.5.4.1.1", tcb_info)
