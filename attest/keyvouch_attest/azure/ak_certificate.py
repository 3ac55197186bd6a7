"""Microsoft's certificate for the attestation key: a sign that the VM runs in Azure."""

from collections.abc import Sequence
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509 import verification

from keyvouch_attest.framing import sha256
from keyvouch_attest.pki.cache import FLEET, Cache
from keyvouch_attest.pki.certificates import Role, Validity
from keyvouch_attest.pki.der import split
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import parsing, refusal

# Azure Virtual TPM Root Certificate Authority 2023
_MICROSOFT_ROOT = "5cbc52672ae101263c2976736044a964c1182ce9412c39937183baddcccb8cdf"
_ROLE = Role("azure.ak_", "the AK certificate's chain", pinned={_MICROSOFT_ROOT})

_ANY = verification.ExtensionPolicy.permit_all()
_CA = _ANY.require_present(x509.BasicConstraints, verification.Criticality.AGNOSTIC, None)


class _Chain(NamedTuple):
    root: str
    validity: Validity


_chains: Cache[_Chain] = Cache(FLEET)


def check_ak_certificate(files: Sequence[bytes], ak: bytes, inquiry: Inquiry) -> str:
    """The root that certifies the key whose hash is `ak`. Revocation is not checked."""
    key = b"".join([ak, *map(sha256, files)])
    chain = _chains.get(key) or _chains.put(key, ak, _verify(files, ak, inquiry))
    _ROLE.check_root(chain.root, inquiry)
    _ROLE.check_dates(chain.validity, inquiry)
    return chain.root


def _verify(files: Sequence[bytes], ak: bytes, inquiry: Inquiry) -> _Chain:
    with parsing(_ROLE.rule, _ROLE.what):
        given = [x509.load_der_x509_certificate(der) for file in files for der in split(file)]
        leaf = next((each for each in given if _key_hash(each) == ak), None)
        root = next((each for each in given if each.issuer == each.subject), None)
        if leaf is None or root is None:
            lacking = "its root" if leaf else "a certificate for this attestation key"
            raise refusal(_ROLE.rule, f"{_ROLE.what} lacks {lacking}")
        _ROLE.check_root(_key_hash(root).hex(), inquiry)
        _ROLE.check_dates(_validity([leaf]), inquiry)
        builder = verification.PolicyBuilder().store(verification.Store([root])).time(inquiry.now)
        verifier = builder.extension_policies(ca_policy=_CA, ee_policy=_ANY).build_client_verifier()
        try:
            chain = verifier.verify(leaf, given).chain
        except verification.VerificationError:
            raise refusal(_ROLE.rule, f"{_ROLE.what} has a link that does not hold") from None
        return _Chain(_key_hash(root).hex(), _validity(chain))


def _validity(chain: Sequence[x509.Certificate]) -> Validity:
    start = max(each.not_valid_before_utc for each in chain)
    return Validity(start, min(each.not_valid_after_utc for each in chain))


def _key_hash(certificate: x509.Certificate) -> bytes:
    key = certificate.public_key()
    return sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
