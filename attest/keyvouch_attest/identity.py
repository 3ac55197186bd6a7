"""Identities of owners, operators, auditors and brokers: an Ed25519 key with a signed HPKE key."""

import base64
import binascii
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nacl.signing import SigningKey

from keyvouch_attest import files, hpke, limits
from keyvouch_attest.errors import InputError
from keyvouch_attest.framing import digest, frame
from keyvouch_attest.signatures import is_signed

_SIGNING_BYTES = 32
_SIGNATURE_BYTES = 64
_PUBLIC_TAG = b"keyvouch-public-identity-v1"
_PRIVATE_TAG = b"keyvouch-private-identity-v1"


def fingerprint_of(signing_key: bytes) -> str:
    return digest("fingerprint", signing_key).hex()


@dataclass(frozen=True, repr=False)
class PublicIdentity:
    signing_key: bytes
    hpke_key: bytes
    hpke_key_signature: bytes

    def __post_init__(self) -> None:
        if len(self.hpke_key) != hpke.PUBLIC_KEY_BYTES or not is_signed(
            self.signing_key, frame("hpke key", self.hpke_key), self.hpke_key_signature
        ):
            raise InputError("the public identity is damaged: its own signature fails")

    def __repr__(self) -> str:
        return f"PublicIdentity({self.fingerprint})"

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.signing_key)

    def to_bytes(self) -> bytes:
        return self.signing_key + self.hpke_key + self.hpke_key_signature

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(
            data[:_SIGNING_BYTES], data[_SIGNING_BYTES:-_SIGNATURE_BYTES], data[-_SIGNATURE_BYTES:]
        )

    def to_text(self) -> str:
        return _armor(_PUBLIC_TAG, self.to_bytes()).decode()

    @classmethod
    def load(cls, path: Path) -> Self:
        text = files.read_limited(path, limits.SETTINGS_BYTES, "public identity")
        return cls.from_bytes(_dearmor(_PUBLIC_TAG, text, path))


class Identity:
    """The private half. Its seed is the Ed25519 seed, then the HPKE seed."""

    SEED_BYTES = _SIGNING_BYTES + hpke.SEED_BYTES

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self._signing_key = SigningKey(seed[:_SIGNING_BYTES])
        self.recipient = hpke.Recipient(seed[_SIGNING_BYTES:])
        hpke_key = self.recipient.public_key
        self.public = PublicIdentity(
            bytes(self._signing_key.verify_key), hpke_key, self.sign(frame("hpke key", hpke_key))
        )

    def __repr__(self) -> str:
        return f"Identity({self.public.fingerprint})"

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(cls.SEED_BYTES))

    def sign(self, message: bytes) -> bytes:
        """Sign a framed message or a note's text. A frame starts with NUL, and a note has none."""
        return self._signing_key.sign(message).signature

    def save(self, path: Path) -> Path:
        """Write a new private file, and beside it the public one, whose path is returned."""
        # Without the checksum, a damaged seed would load as someone else.
        text = _armor(_PRIVATE_TAG, self._seed + self._checksum())
        public_path = path.with_name(f"{path.name}.pub")
        if public_path.exists():
            raise InputError(f"{public_path} already exists, and was left as it is")
        files.write_atomically(path, text, mode=files.PRIVATE, replace=False)
        files.write_atomically(public_path, self.public.to_text().encode())
        return public_path

    @classmethod
    def load(cls, path: Path) -> Self:
        text = files.read_limited(path, limits.SETTINGS_BYTES, "identity")
        data = _dearmor(_PRIVATE_TAG, text, path)
        files.check_private(path, "identity")
        if len(data) > cls.SEED_BYTES:
            identity = cls(data[: cls.SEED_BYTES])
            if data[cls.SEED_BYTES :] == identity._checksum():
                return identity
        raise InputError(f"the identity {path} is damaged: its checksum fails")

    def _checksum(self) -> bytes:
        return digest("identity checksum", self.public.to_bytes())


def load_either(path: Path) -> PublicIdentity:
    """The public half, from a public or a private file."""
    is_private = _PRIVATE_TAG in files.read_limited(path, limits.SETTINGS_BYTES, "identity")
    return Identity.load(path).public if is_private else PublicIdentity.load(path)


def _armor(tag: bytes, data: bytes) -> bytes:
    return tag + b"\n" + base64.encodebytes(data)


def _dearmor(tag: bytes, text: bytes, path: Path) -> bytes:
    found, *lines = text.decode("utf-8-sig", "replace").encode().split() or [b""]
    if found != tag:
        # Only a known first line is named: any other file's content may be a secret.
        hints = {_PRIVATE_TAG: " (it is the private one)", _PUBLIC_TAG: " (it is the public one)"}
        raise InputError(f"{path} is not a {tag.decode()} file{hints.get(found, '')}")
    try:
        return base64.b64decode(b"".join(lines), validate=True)
    except binascii.Error:
        raise InputError(f"the identity {path} is damaged: it is not base64") from None
