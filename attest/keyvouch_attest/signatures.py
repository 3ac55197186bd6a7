"""Ed25519 verification. libsodium also refuses small-order and non-canonical keys."""

from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey


def is_signed(public_key: bytes, message: bytes, signature: bytes) -> bool:
    try:
        VerifyKey(public_key).verify(message, signature)
    except CryptoError:
        return False
    return True
