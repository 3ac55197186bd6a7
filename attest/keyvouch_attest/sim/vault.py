"""The private keys behind a simulator's roots."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from keyvouch_attest.framing import digest

RSA_BITS = 4096
SEED_BYTES = 32
_PSS = padding.PSS(padding.MGF1(hashes.SHA384()), salt_length=48)


@dataclass(frozen=True, eq=False, repr=False)
class Vault:
    """AMD's two RSA keys, and the seed from which every elliptic-curve key is derived."""

    seed: bytes
    ark: rsa.RSAPrivateKey
    ask: rsa.RSAPrivateKey
    # RSA-PSS is salted, so the same bytes come out twice only if the signature is remembered.
    signatures: dict[bytes, bytes] = field(default_factory=dict)
    used: set[bytes] = field(default_factory=set)

    @classmethod
    def generate(cls) -> Self:
        with ThreadPoolExecutor(2) as pool:
            ark, ask = pool.map(rsa.generate_private_key, [65537] * 2, [RSA_BITS] * 2)
        return cls(secrets.token_bytes(SEED_BYTES), ark, ask)

    def sign(self, key: rsa.RSAPrivateKey, body: bytes) -> bytes:
        index = digest("simulator-signature", self.seed, key is self.ark, body)
        self.used.add(index)
        return self.signatures.get(index) or self.signatures.setdefault(
            index, key.sign(body, _PSS, hashes.SHA384())
        )
