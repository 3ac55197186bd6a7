"""Certificate revocation lists."""

from dataclasses import dataclass
from datetime import datetime

from cryptography import x509

from keyvouch_attest.framing import sha256
from keyvouch_attest.pki.cache import SHARED, Cache
from keyvouch_attest.pki.certificates import Certificate
from keyvouch_attest.pki.der import Signed, split
from keyvouch_attest.pki.refusals import parsing, refusal
from keyvouch_attest.pki.revocation import Status, Word


@dataclass(frozen=True, slots=True)
class Crl:
    issued_at: datetime
    expires_at: datetime
    listed: dict[int, Status]

    def word_on(self, certificate: Certificate) -> Word:
        status = self.listed.get(certificate.serial, Status.GOOD)
        return Word(status, self.issued_at, self.expires_at)


_lists: Cache[Crl] = Cache(SHARED)


def verify_crl(body: bytes, issuer: Certificate, rule: str) -> Crl:
    key = issuer.content + sha256(body)
    if known := _lists.get(key):
        return known
    with parsing(rule, f"the CRL of {issuer.name}"):
        (der,) = split(body)
        signed = Signed(der)
        if not (issuer.signs_crls and signed.is_signed_by(issuer.key)):
            raise refusal(rule, f"the CRL is not signed by {issuer.name}")
        parsed = x509.load_der_x509_crl(der)
        if parsed.issuer.public_bytes() != issuer.subject:
            raise refusal(rule, f"the CRL names another issuer than {issuer.name}")
        # A delta or a partition would leave revocations out; both mark themselves critical.
        if any(extension.critical for extension in parsed.extensions):
            raise refusal(rule, "the CRL has an unknown critical extension")
        crl = Crl(
            parsed.last_update_utc,
            parsed.next_update_utc or parsed.last_update_utc,
            {entry.serial_number: _status(entry) for entry in parsed},
        )
    return _lists.put(key, sha256(signed.content), crl)


def _status(entry: x509.RevokedCertificate) -> Status:
    for extension in entry.extensions:
        if type(extension.value) is x509.CRLReason:
            return Status.listed_for(extension.value.reason)
    return Status.REVOKED
