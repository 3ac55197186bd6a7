"""Attestation tokens: what their issuer and their readers must agree on."""

from keyvouch_attest.errors import InputError
from keyvouch_attest.framing import frame, sha256

ALGORITHM = "ES256"
EAR_PROFILE = "tag:ietf.org,2026:rats/ear#04"
AFFIRMING, CONTRAINDICATED = "affirming", "contraindicated"
LIFETIME_SECONDS = 300
LEEWAY_SECONDS = 30

_AUDIENCE_BYTES = range(1, 513)
_NONCE_BYTES = range(8, 89)  # what EAT allows in JSON


def bound_bytes(token_intent: bytes) -> bytes:
    """A frame is not valid protobuf, so evidence made for a token can never release a key."""
    return frame("token intent", token_intent)


def policy_id(toml: str) -> str:
    """The same for a policy however its lines end."""
    text = toml.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    return f"urn:keyvouch:policy:sha256:{sha256(text.encode()).hex()}"


def check_terms(audience: str, nonce: str, policy: str | None = None) -> None:
    if _size(audience) not in _AUDIENCE_BYTES:
        raise InputError(f"a token needs an audience of 1 to {_AUDIENCE_BYTES[-1]} bytes of text")
    if _size(nonce) not in _NONCE_BYTES:
        least, most = _NONCE_BYTES[0], _NONCE_BYTES[-1]
        raise InputError(f"a token needs a nonce of {least} to {most} bytes of text")
    # A truncated file must not turn the check off.
    if policy is not None and not policy.strip():
        raise InputError("the token's policy is empty")


def _size(text: object) -> int:
    return len(text.encode()) if isinstance(text, str) and text.isprintable() else 0
