"""Certificates, written field by field.

cryptography's builders will not reproduce the vendors' quirks (serial 0, spelled-out defaults, the
wrong kind of date), nor sign an OCSP answer the same way twice.
"""

import base64
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache, partial
from typing import Self, TypeVar

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from keyvouch_attest.framing import frame
from keyvouch_attest.sim.spec import Condition

T = TypeVar("T")

SHA384_OID = "2.16.840.1.101.3.4.2.2"
P256, P384 = ec.SECP256R1(), ec.SECP384R1()
_ECDSA = {
    P256.name: ec.ECDSA(hashes.SHA256(), deterministic_signing=True),
    P384.name: ec.ECDSA(hashes.SHA384(), deterministic_signing=True),
}
_ECDSA_OIDS = {
    P256.name: x509.SignatureAlgorithmOID.ECDSA_WITH_SHA256,
    P384.name: x509.SignatureAlgorithmOID.ECDSA_WITH_SHA384,
}
_BACKDATING = timedelta(minutes=5)  # for verifiers whose clocks run behind


def tagged(tag: int, *contents: bytes) -> bytes:
    """A DER value: an OCTET STRING's length and contents under another tag."""
    return bytes([tag]) + asn1.encode_der(b"".join(contents))[1:]


def sequence(*contents: bytes) -> bytes:
    return tagged(0x30, *contents)


def explicit(number: int, *contents: bytes) -> bytes:
    return tagged(0xA0 + number, *contents)


def encode(value: int | bytes) -> bytes:
    """A BOOLEAN, INTEGER or OCTET STRING."""
    return asn1.encode_der(value)


@cache
def oid(dotted: str) -> bytes:
    return asn1.encode_der(x509.ObjectIdentifier(dotted))


def generalized_time(moment: datetime) -> bytes:
    return asn1.encode_der(asn1.GeneralizedTime(moment))


def x509_time(moment: datetime) -> bytes:
    return asn1.encode_der(asn1.UTCTime(moment)) if moment.year < 2050 else generalized_time(moment)


SHA384 = sequence(oid(SHA384_OID), tagged(0x05))


@dataclass(frozen=True)
class Window:
    start: datetime
    end: datetime

    def lapsed(self) -> Self:
        """As long a window that closed before this one opened."""
        shift = self.end - self.start + timedelta(days=1)
        return type(self)(self.start - shift, self.end - shift)

    def amended(self) -> Self:
        """For bad news, which must supersede the good news of the same period."""
        return type(self)(self.start + timedelta(minutes=1), self.end)

    def when(self, condition: Condition) -> Self:
        """The window of a list or an answer that is in this condition."""
        if condition == "stale":
            return self.lapsed()
        return self.amended() if condition in ("revoked", "held") else self


FOREVER = Window(datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC))


@dataclass(frozen=True)
class Schedule:
    """Something reissued at fixed times, so that every process makes the same bytes."""

    every: timedelta
    lasts: timedelta

    def at(self, now: datetime) -> Window:
        start = FOREVER.start + (now - FOREVER.start) // self.every * self.every - _BACKDATING
        return Window(start, start + self.lasts)

    def issuer(self, issue: Callable[[datetime], T]) -> Callable[[datetime], T]:
        """`issue`, called once in each period."""
        latest = lru_cache(maxsize=1)(issue)
        return lambda now: latest(self.at(now).start + _BACKDATING)


def derive(size: int, *names: bytes | str | int) -> bytes:
    return hashlib.shake_256(frame("simulator", *names)).digest(size)


def unknown_seed(seed: bytes) -> bytes:
    """For authorities with the right names and the wrong keys."""
    return derive(32, "impostor", seed)


def derive_key(
    seed: bytes, *names: bytes | str | int, curve: ec.EllipticCurve = P384
) -> ec.EllipticCurvePrivateKey:
    # One byte short of the group's order, and so always in range.
    scalar = derive(curve.key_size // 8 - 1, seed, *names)
    return ec.derive_private_key(1 + int.from_bytes(scalar), curve)


def sign_raw(
    key: ec.EllipticCurvePrivateKey, message: bytes, *, bad: bool = False, repeatable: bool = True
) -> tuple[int, int]:
    ecdsa = _ECDSA[key.curve.name]
    r, s = decode_dss_signature(
        key.sign(message, ecdsa if repeatable else ec.ECDSA(ecdsa.algorithm))
    )
    return r ^ bad, s


def sign_joined(key: ec.EllipticCurvePrivateKey, message: bytes, **how: bool) -> bytes:
    """r, then s, each big-endian and as long as the key."""
    return b"".join(half.to_bytes(key.key_size // 8) for half in sign_raw(key, message, **how))


@dataclass(frozen=True, eq=False)
class Party:
    """A name and the key behind it."""

    name: bytes
    spki: bytes
    key_bits: bytes
    algorithm: bytes
    sign: Callable[[bytes], bytes]

    @property
    def key_id(self) -> bytes:
        return hashlib.sha1(self.key_bits, usedforsecurity=False).digest()

    def signed(self, body: bytes, *trailer: bytes) -> bytes:
        return sequence(body, self.algorithm, tagged(0x03, b"\0", self.sign(body)), *trailer)


def spki(key: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey) -> bytes:
    return key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def ec_party(name: bytes, key: ec.EllipticCurvePrivateKey) -> Party:
    point = key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
    algorithm, ecdsa = _ECDSA_OIDS[key.curve.name].dotted_string, _ECDSA[key.curve.name]
    return Party(
        name, spki(key), point, sequence(oid(algorithm)), lambda body: key.sign(body, ecdsa)
    )


def rsa_party(name: bytes, key: rsa.RSAPrivateKey) -> Party:
    bits = key.public_key().public_bytes(Encoding.DER, PublicFormat.PKCS1)
    algorithm = sequence(
        oid(x509.SignatureAlgorithmOID.RSA_WITH_SHA256.dotted_string), tagged(0x05)
    )
    sign = partial(key.sign, padding=padding.PKCS1v15(), algorithm=hashes.SHA256())
    return Party(name, spki(key), bits, algorithm, sign)


_ATTRIBUTES = {
    "C": x509.NameOID.COUNTRY_NAME,
    "CN": x509.NameOID.COMMON_NAME,
    "L": x509.NameOID.LOCALITY_NAME,
    "O": x509.NameOID.ORGANIZATION_NAME,
    "OU": x509.NameOID.ORGANIZATIONAL_UNIT_NAME,
    "ST": x509.NameOID.STATE_OR_PROVINCE_NAME,
    "SERIAL": x509.NameOID.SERIAL_NUMBER,
}


def name(**attributes: str) -> bytes:
    pairs = attributes.items()
    return x509.Name(
        x509.NameAttribute(_ATTRIBUTES[key], text) for key, text in pairs
    ).public_bytes()


def derived_party(seed: bytes, **attributes: str) -> Party:
    subject = name(**attributes)
    return ec_party(subject, derive_key(seed, subject))


def raw_extension(dotted: str, value: bytes, *, critical: bool = False) -> bytes:
    return sequence(oid(dotted), encode(True) if critical else b"", encode(value))


def extension(value: x509.ExtensionType, *, critical: bool = False) -> bytes:
    return raw_extension(value.oid.dotted_string, value.public_bytes(), critical=critical)


def constraints(*, ca: bool, path_length: int | None = None, critical: bool = True) -> bytes:
    return extension(x509.BasicConstraints(ca, path_length), critical=critical)


def _usage(
    *, data: bool = False, commits: bool = False, certificates: bool = False, crls: bool = False
) -> bytes:
    usage = x509.KeyUsage(data, commits, False, False, False, certificates, crls, False, False)
    return extension(usage, critical=True)


SIGNS_DATA = _usage(data=True)
SIGNS_AND_COMMITS = _usage(data=True, commits=True)
SIGNS_CERTIFICATES = _usage(certificates=True)
SIGNS_CERTIFICATES_AND_CRLS = _usage(certificates=True, crls=True)


def subject_key_id(subject: Party) -> bytes:
    return extension(x509.SubjectKeyIdentifier(subject.key_id))


def authority_key_id(issuer: Party) -> bytes:
    return extension(x509.AuthorityKeyIdentifier(issuer.key_id, None, None))


def crl_location(url: str) -> bytes:
    point = x509.DistributionPoint([x509.UniformResourceIdentifier(url)], None, None, None)
    return extension(x509.CRLDistributionPoints([point]))


@dataclass(frozen=True, eq=False)
class Certificate:
    subject: Party
    issuer: Party
    serial: int
    der: bytes


def certify(
    subject: Party,
    issuer: Party,
    serial: int,
    extensions: Iterable[bytes],
    window: Window = FOREVER,
    time: Callable[[datetime], bytes] = x509_time,
) -> Certificate:
    body = sequence(
        explicit(0, encode(2)),
        encode(serial),
        issuer.algorithm,
        issuer.name,
        sequence(time(window.start), time(window.end)),
        subject.name,
        subject.spki,
        explicit(3, sequence(*extensions)),
    )
    return Certificate(subject, issuer, serial, issuer.signed(body))


def certify_with_key_ids(
    subject: Party,
    issuer: Party,
    extensions: Iterable[bytes],
    serial: bytes = b"",
    window: Window = FOREVER,
    time: Callable[[datetime], bytes] = x509_time,
) -> Certificate:
    number = int.from_bytes(serial or subject.key_id[:16])
    extensions = [*extensions, subject_key_id(subject), authority_key_id(issuer)]
    return certify(subject, issuer, number, extensions, window, time)


def crl_body(issuer: Party, window: Window, revoked: Iterable[int]) -> bytes:
    since = x509_time(window.start)
    entries = [sequence(encode(serial), since) for serial in revoked]
    number = x509.CRLNumber((window.start - FOREVER.start) // timedelta(minutes=1))
    return sequence(
        encode(1),
        issuer.algorithm,
        issuer.name,
        since,
        x509_time(window.end),
        sequence(*entries) if entries else b"",
        explicit(0, sequence(authority_key_id(issuer), extension(number))),
    )


def base64_lines(certificate: Certificate) -> str:
    text = base64.b64encode(certificate.der).decode()
    return "".join([f"{text[start : start + 64]}\n" for start in range(0, len(text), 64)])


def pem(*chain: Certificate) -> bytes:
    blocks = map(base64_lines, chain)
    return "".join(
        f"-----BEGIN CERTIFICATE-----\n{block}-----END CERTIFICATE-----\n" for block in blocks
    ).encode()
