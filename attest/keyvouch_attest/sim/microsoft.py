"""Microsoft's certificate authorities for the attestation keys of Azure's vTPMs."""

from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric import rsa

from keyvouch_attest.azure import layout
from keyvouch_attest.sim import pki
from keyvouch_attest.sim.pki import Certificate, Party

_CA = [pki.constraints(ca=True), pki.SIGNS_CERTIFICATES_AND_CRLS]


@lru_cache(maxsize=64)
def root(seed: bytes) -> Certificate:
    party = _party(seed, "Azure Virtual TPM Root Certificate Authority")
    return pki.certify_with_key_ids(party, party, _CA)


def attachments(seed: bytes, key: rsa.RSAPrivateKey) -> dict[str, bytes]:
    issuer = _party(seed, "Azure Cloud Virtual TPM CA")
    subject = pki.rsa_party(pki.name(CN="ConfidentialVM.invalid"), key)
    chain = (
        pki.certify_with_key_ids(subject, issuer, [pki.constraints(ca=False), pki.SIGNS_DATA]),
        pki.certify_with_key_ids(issuer, root(seed).subject, _CA),
        root(seed),
    )
    return dict(zip(layout.AK_CERTIFICATE_FILES, map(pki.pem, chain), strict=True))


def _party(seed: bytes, common_name: str) -> Party:
    return pki.derived_party(seed, C="US", O="Keyvouch simulated Microsoft", CN=common_name)
