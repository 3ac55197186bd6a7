"""Intel's certificate authorities, and what its provisioning certification service supplies."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric import ec

from keyvouch_attest.sim import pki, tcb_documents
from keyvouch_attest.sim.pki import Certificate, Party, Window, encode, sequence, tagged
from keyvouch_attest.sim.spec import Condition, TdxSpec
from keyvouch_attest.tdx import layout

# The other periods are multiples of the first.
DOCUMENTS = pki.Schedule(every=timedelta(days=15), lasts=timedelta(days=30))  # and the PCK CRL
ROOT_CRLS = pki.Schedule(every=timedelta(days=180), lasts=timedelta(days=365))
LEAVES = pki.Schedule(every=timedelta(days=360), lasts=timedelta(days=2557))

_ROOT_CRL = "https://certificates.invalid/IntelSGXRootCA.der"
_PCK_CRL = "https://pcs.invalid/sgx/certification/v4/pckcrl?ca=platform&encoding=der"
_ROOT, _CA, _SIGNER = layout.ROOT_NAME, next(iter(layout.PCK_CA_NAMES)), layout.SIGNER_NAME


@lru_cache(maxsize=64)
def root(seed: bytes) -> Certificate:
    party, uses = _party(seed, _ROOT), pki.SIGNS_CERTIFICATES_AND_CRLS
    return _certify(party, party, _ROOT_CRL, [uses, pki.constraints(ca=True, path_length=1)])


def pck_key(seed: bytes, cpu: TdxSpec) -> ec.EllipticCurvePrivateKey:
    """As on real chips, one key for each firmware level."""
    levels = tcb_documents.platform_svns(cpu.platform_status)
    return pki.derive_key(seed, "PCK", cpu.chip, levels, curve=pki.P256)


def pck_chain(seed: bytes, cpu: TdxSpec, now: datetime) -> bytes:
    return pki.pem(_leaf(seed, cpu, now), _ca(seed, cpu.revoked_authority == "PCK CA"), root(seed))


def attachments(seed: bytes, cpu: TdxSpec, now: datetime) -> dict[str, bytes]:
    window, signer = DOCUMENTS.at(now), _signer(seed, cpu.revoked_authority == "TCB signer")
    key, number = _key(seed, _SIGNER), cpu.evaluation_number
    # A revoked authority is a spare certificate, so that healthy machines still pass.
    spares = (_ca(seed, True).serial, _signer(seed, True).serial) if cpu.revoked_authority else ()
    leaves = (_leaf(seed, cpu, now).serial,) if cpu.crl == "revoked" else ()
    files = {
        layout.ROOT_CRL_FILE: _crl(seed, _ROOT, cpu.root_crl, ROOT_CRLS.at(now), spares),
        layout.PCK_CRL_FILE: _crl(seed, _CA, cpu.crl, window, leaves),
        layout.SIGNER_FILE: pki.pem(signer, root(seed)),
        layout.TCB_INFO_FILE: tcb_documents.tcb_info(key, number, cpu.tcb_info, window),
        layout.QE_IDENTITY_FILE: tcb_documents.qe_identity(key, number, cpu.qe_identity, window),
    }
    return {name: body for name, body in files.items() if body}


@lru_cache(maxsize=64)
def _key(seed: bytes, role: str) -> ec.EllipticCurvePrivateKey:
    return pki.derive_key(seed, "Intel", role, curve=pki.P256)


def _name(role: str) -> bytes:
    organisation = "Keyvouch simulated Intel"
    return pki.name(CN=role, O=organisation, L="Santa Clara", ST="CA", C="US")


@lru_cache(maxsize=64)
def _party(seed: bytes, role: str) -> Party:
    return pki.ec_party(_name(role), _key(seed, role))


def _certify(
    subject: Party,
    issuer: Party,
    crl: str,
    extensions: Iterable[bytes],
    window: Window = pki.FOREVER,
    *,
    spare: bool = False,
) -> Certificate:
    serial = pki.derive(20, "serial", subject.key_bits, window.start.isoformat(), spare)
    usual = [pki.authority_key_id(issuer), pki.crl_location(crl), pki.subject_key_id(subject)]
    return pki.certify(subject, issuer, int.from_bytes(serial) >> 1, [*usual, *extensions], window)


@lru_cache(maxsize=64)
def _ca(seed: bytes, spare: bool) -> Certificate:
    extensions = [pki.SIGNS_CERTIFICATES_AND_CRLS, pki.constraints(ca=True, path_length=0)]
    return _certify(_party(seed, _CA), root(seed).subject, _ROOT_CRL, extensions, spare=spare)


@lru_cache(maxsize=64)
def _signer(seed: bytes, spare: bool) -> Certificate:
    extensions = [pki.SIGNS_AND_COMMITS, pki.constraints(ca=False)]
    return _certify(_party(seed, _SIGNER), root(seed).subject, _ROOT_CRL, extensions, spare=spare)


def _leaf(seed: bytes, cpu: TdxSpec, now: datetime) -> Certificate:
    subject = pki.ec_party(_name(layout.PCK_NAME), pck_key(seed, cpu))
    extensions = [pki.SIGNS_AND_COMMITS, pki.constraints(ca=False), _sgx_extension(cpu)]
    window = LEAVES.at(now).lapsed() if cpu.expired else LEAVES.at(now)
    return _certify(subject, _party(seed, _CA), _PCK_CRL, extensions, window)


def _sgx_extension(cpu: TdxSpec) -> bytes:
    def entries(prefix: str, *values: bytes) -> bytes:
        numbered = enumerate(values, start=1)
        return sequence(*(sequence(pki.oid(f"{prefix}.{arc}"), value) for arc, value in numbered))

    svns = tcb_documents.platform_svns(cpu.platform_status)
    value = entries(
        layout.SGX_OID,
        encode(pki.derive(16, "PPID", cpu.chip)),
        entries(layout.TCB_OID, *map(encode, svns), encode(tcb_documents.PCE_SVN), encode(svns)),
        encode(tcb_documents.PCE_ID),
        encode(tcb_documents.FMSPC),
        tagged(0x0A, b"\1"),  # scalable SGX
        encode(pki.derive(16, "platform instance", cpu.chip)),
        entries(f"{layout.SGX_OID}.7", *[encode(True)] * 3),  # a dynamic platform, cached keys, SMT
    )
    return pki.raw_extension(layout.SGX_OID, value)


@lru_cache(maxsize=64)
def _crl(
    seed: bytes, role: str, condition: Condition, window: Window, revoked: tuple[int, ...]
) -> bytes:
    if condition == "missing":
        return b""
    window = window.when("revoked" if revoked and condition == "good" else condition)
    signer = _party(pki.unknown_seed(seed) if condition == "forged" else seed, role)
    return signer.signed(pki.crl_body(_party(seed, role), window, revoked))
