"""What AMD's key distribution service and the host supply: certificates and the CRL."""

import uuid
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import lru_cache, partial

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from keyvouch_attest.sim import pki
from keyvouch_attest.sim.models import CPUS
from keyvouch_attest.sim.pki import Certificate, Party, Window, encode, explicit, sequence
from keyvouch_attest.sim.spec import Condition, SnpSpec
from keyvouch_attest.sim.vault import Vault
from keyvouch_attest.snp.brought import TABLE_ENTRY
from keyvouch_attest.snp.chain import AMD_ARC, TCB_ARCS

CRLS = pki.Schedule(every=timedelta(days=30), lasts=timedelta(days=43))
LEAVES = {
    "vcek": pki.Schedule(every=timedelta(days=360), lasts=timedelta(days=2557)),
    "vlek": pki.Schedule(every=timedelta(days=180), lasts=timedelta(days=365)),
}
PROVIDER = "CN=simulated.invalid"

_GUIDS = {
    "ark": "c0b406a4-a803-4952-9743-3fb6014cd0ae",
    "ask": "4ab7b379-bbac-4fe4-a02f-05aef327c782",
    "vcek": "63da758d-e664-4564-adc5-f4b93be8accd",
    "vlek": "a8074bc2-a25a-483e-aae6-39c045a0b8a1",
}
# Serials above the root's. The revoked intermediate is its own certificate, like Genoa's first ASK.
_REVOKED_SERIALS = {"vcek": 0x001, "vlek": 0x101}
_RSA_PSS = sequence(
    pki.oid(x509.SignatureAlgorithmOID.RSASSA_PSS.dotted_string),
    sequence(
        explicit(0, pki.SHA384),
        explicit(1, sequence(pki.oid("1.2.840.113549.1.1.8"), pki.SHA384)),  # MGF1
        explicit(2, encode(48)),
        explicit(3, encode(1)),  # a default, which DER forbids and AMD writes
    ),
)


@dataclass(frozen=True, eq=False)
class _Authorities:
    ark: Certificate
    ask: Certificate
    chain: bytes
    forger: Party


def hardware_id(product: str, chip: str) -> bytes:
    return pki.derive(8 if product == "Turin" else 64, "chip id", product, chip)


def signing_key(vault: Vault, cpu: SnpSpec) -> ec.EllipticCurvePrivateKey:
    """As on real chips, one key for each firmware level; a VLEK serves a provider's whole fleet."""
    holder = (cpu.certified_chip or cpu.chip) if cpu.signing_key == "vcek" else PROVIDER
    levels = bytes((cpu.certified_tcb or cpu.reported_tcb).values())
    return pki.derive_key(vault.seed, cpu.signing_key, cpu.product, holder, levels)


def attachments(vault: Vault, cpu: SnpSpec, now: datetime) -> dict[str, bytes]:
    issuers = _authorities(vault, cpu.product, cpu.signing_key, cpu.crl == "revoked", cpu.untrusted)
    leaf = _leaf(vault, cpu, issuers.ask.subject, now)
    if cpu.certificate_table:
        entries = {"ark": issuers.ark, "ask": issuers.ask, cpu.signing_key: leaf}
        files = {"auxblob.bin": _certificate_table(entries)}
    else:
        files = {f"{cpu.signing_key}.der": leaf.der, "chain.pem": issuers.chain}
    if cpu.crl != "missing":
        files["crl.der"] = _crl(issuers, cpu.crl, CRLS.at(now))
    return files


def _name(common_name: str) -> bytes:
    return pki.name(
        OU="Engineering",
        C="US",
        L="Santa Clara",
        ST="CA",
        O="Keyvouch simulated AMD",
        CN=common_name,
    )


def _party(vault: Vault, common_name: str, key: rsa.RSAPrivateKey) -> Party:
    party = pki.rsa_party(_name(common_name), key)
    return replace(party, algorithm=_RSA_PSS, sign=partial(vault.sign, key))


@lru_cache(maxsize=64)
def _authorities(
    vault: Vault, product: str, kind: str, revoked: bool, untrusted: bool
) -> _Authorities:
    # With the two keys swapped the chain is sound, and ends in a root that nobody has named.
    root_key, ask_key = (vault.ask, vault.ark) if untrusted else (vault.ark, vault.ask)
    root = _party(vault, f"ARK-{product}", root_key)
    signer = _party(vault, f"SEV-{product}" if kind == "vcek" else f"SEV-VLEK-{product}", ask_key)
    serial = CPUS[product].root_serial
    root_extensions = [
        pki.SIGNS_CERTIFICATES_AND_CRLS,
        pki.subject_key_id(root),
        pki.constraints(ca=True),
        pki.crl_location(f"https://kds.invalid/vcek/v1/{product}/crl"),
    ]
    signer_extensions = [
        pki.subject_key_id(signer),
        pki.authority_key_id(root),
        pki.constraints(ca=True, path_length=0),
        pki.SIGNS_CERTIFICATES,
        pki.crl_location(f"https://kds.invalid/{kind}/v1/{product}/crl"),
    ]
    ark = pki.certify(root, root, serial, root_extensions)
    ask = pki.certify(
        signer, root, serial + _REVOKED_SERIALS[kind] + (not revoked), signer_extensions
    )
    return _Authorities(ark, ask, pki.pem(ask, ark), _party(vault, f"ARK-{product}", ask_key))


def _leaf(vault: Vault, cpu: SnpSpec, issuer: Party, now: datetime) -> Certificate:
    tcb = cpu.certified_tcb or cpu.reported_tcb
    reserved = range(5 if "fmc" in tcb else 4, 8)
    levels = {TCB_ARCS[part]: level for part, level in tcb.items()} | dict.fromkeys(reserved, 0)
    is_vcek = cpu.signing_key == "vcek"
    product = CPUS[cpu.product].certified_name if is_vcek else cpu.product
    values = {"1": encode(int("fmc" in tcb)), "2": pki.tagged(0x16, product.encode())}
    values |= {f"3.{arc}": encode(level) for arc, level in levels.items()}
    if is_vcek:
        values["4"] = hardware_id(cpu.product, cpu.certified_chip or cpu.chip)  # bare, with no tag
    else:
        values["5"] = pki.tagged(0x16, PROVIDER.encode())
    subject = pki.ec_party(_name(f"SEV-{cpu.signing_key.upper()}"), signing_key(vault, cpu))
    extensions = [pki.raw_extension(f"{AMD_ARC}.{arc}", value) for arc, value in values.items()]
    window = LEAVES[cpu.signing_key].at(now)
    return pki.certify(subject, issuer, 0, extensions, window.lapsed() if cpu.expired else window)


@lru_cache(maxsize=64)
def _crl(issuers: _Authorities, condition: Condition, window: Window) -> bytes:
    root = issuers.ark.subject
    serials = [issuers.ark.serial + offset for offset in _REVOKED_SERIALS.values()]
    body = pki.crl_body(root, window.when(condition), serials if condition == "revoked" else [])
    return (issuers.forger if condition == "forged" else root).signed(body)


def _certificate_table(entries: dict[str, Certificate]) -> bytes:
    header, bodies = b"", b""
    for role, certificate in entries.items():
        offset = TABLE_ENTRY.size * (len(entries) + 1) + len(bodies)
        body = pki.pem(certificate)
        header += TABLE_ENTRY.pack(uuid.UUID(_GUIDS[role]).bytes, offset, len(body))
        bodies += body
    return header + bytes(TABLE_ENTRY.size) + bodies
