"""Intel's signature scheme, ECDSA P-256 with SHA-256, for data, certificates and CRLs."""

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from keyvouch_attest.framing import sha256
from keyvouch_attest.pki.cache import SHARED, Cache
from keyvouch_attest.pki.certificates import Certificate, Role
from keyvouch_attest.pki.crl import Crl
from keyvouch_attest.pki.der import Signed, split
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import parsing, refusal
from keyvouch_attest.pki.revocation import Status

# A SubjectPublicKeyInfo, up to the point's x and y.
KEY_PREFIX = bytes.fromhex("3059301306072a8648ce3d020106082a8648ce3d03010703420004")

_ISSUER, _KEY = 3, 6  # places in a TBSCertificate
_CURVE, _ECDSA = ec.SECP256R1(), ec.ECDSA(hashes.SHA256())

_keys: Cache[ec.EllipticCurvePublicKey] = Cache(32_768)
_roots: Cache[Certificate] = Cache(SHARED)
_lists: Cache[Crl] = Cache(SHARED)


def verifies_raw(key: bytes, signature: bytes, message: bytes) -> bool:
    """`signature` is r and s, in 32 bytes each."""
    pair = encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:]))
    return len(signature) == 64 and _verifies(key, pair, message)


def _verifies(key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        (_keys.get(key) or _load(key)).verify(signature, message, _ECDSA)
    except (InvalidSignature, ValueError):
        return False
    return True


def _load(key: bytes) -> ec.EllipticCurvePublicKey:
    if not key.startswith(KEY_PREFIX):
        raise ValueError("not a P-256 key")
    point = key[len(KEY_PREFIX) - 1 :]
    return _keys.put(key, key, ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, point))


class _Signed(Signed):
    def is_signed_by(self, key: bytes) -> bool:
        return _verifies(key, self._signature, self.content)


class P256Role(Role):
    """A role whose every link is P-256."""

    def root(self, der: bytes, inquiry: Inquiry) -> Certificate:
        if root := _roots.get(sha256(der)):
            self.check_root(root.root, inquiry)
            return root
        with parsing(self.rule, self.what):
            signed = _Signed(der)
            fingerprint = sha256(signed.field(_KEY)).hex()
            self.check_root(fingerprint, inquiry)
            self._check_link(signed, signed.field(_KEY), "its own key")
            root = self._read(signed, fingerprint, ())
        return _roots.put(sha256(der), root.content, root)

    def issued(self, der: bytes, issuer: Certificate) -> Certificate:
        with parsing(self.rule, self.what):
            signed = _Signed(der)
            if not issuer.issues or signed.field(_ISSUER) != issuer.subject:
                raise refusal(self.rule, f"in {self.what}, {issuer.name} is not the issuing CA")
            self._check_link(signed, issuer.key, issuer.name)
            return self._read(signed, issuer.root, issuer.lineage)

    def _check_link(self, signed: _Signed, key: bytes, signer: str) -> None:
        if not signed.is_signed_by(key):
            raise refusal(self.rule, f"in {self.what}, a certificate is not signed by {signer}")


def verify_crl(body: bytes, issuer: Certificate, rule: str) -> Crl:
    key = issuer.content + sha256(body)
    if known := _lists.get(key):
        return known
    with parsing(rule, f"the CRL of {issuer.name}"):
        (der,) = split(body)
        signed = _Signed(der)
        if not (issuer.signs_crls and signed.is_signed_by(issuer.key)):
            raise refusal(rule, f"the CRL is not signed by {issuer.name}")
        parsed = x509.load_der_x509_crl(der)
        partial = any(extension.critical for extension in parsed.extensions)
        if partial or parsed.issuer.public_bytes() != issuer.subject:
            raise refusal(rule, f"the CRL is not the complete list of {issuer.name}")
        issued = parsed.last_update_utc
        listed = {entry.serial_number: Status.listed_for(_reason(entry)) for entry in parsed}
        crl = Crl(issued, parsed.next_update_utc or issued, listed)
    return _lists.put(key, sha256(signed.content), crl)


def _reason(entry: x509.RevokedCertificate) -> x509.ReasonFlags | None:
    values = (extension.value for extension in entry.extensions)
    return next((value.reason for value in values if isinstance(value, x509.CRLReason)), None)
