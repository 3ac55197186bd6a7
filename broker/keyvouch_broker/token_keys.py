"""The keys that sign attestation tokens."""

from collections.abc import Iterable
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from keyvouch_attest.framing import digest
from keyvouch_attest.state import State
from keyvouch_attest.tokens import ALGORITHM, LEEWAY_SECONDS, LIFETIME_SECONDS
from keyvouch_broker import clock
from keyvouch_broker.key_store import TOKEN_KEY, KeyStore
from keyvouch_broker.store import SecretRow

_CURVE = ec.SECP256R1()


def new_rows(keys: KeyStore, versions: Iterable[int]) -> list[SecretRow]:
    def generate() -> bytes:
        scalar = ec.generate_private_key(_CURVE).private_numbers().private_value
        return scalar.to_bytes(_CURVE.key_size // 8)

    return [keys.own_row(TOKEN_KEY, generate(), version) for version in versions]


class TokenKeys:
    def __init__(self, keys: KeyStore, state: State) -> None:
        self._keys, self._state = keys, state
        self._loaded: dict[int, tuple[ec.EllipticCurvePrivateKey, dict[str, Any]]] = {}

    def sign(self, claims: dict[str, Any], version: int) -> str:
        key, public = self._load(version)
        return jwt.encode(
            claims, jwt.Key.load(key, ALGORITHM), ALGORITHM, headers={"kid": public["kid"]}
        )

    def published(self) -> dict[str, Any]:
        """The JWKS: the current key, older ones while their tokens may be alive, and the next.

        Readers cache it, so they must have met a key before it first signs.
        """
        since = clock.now_ms() - 1000 * (LIFETIME_SECONDS + LEEWAY_SECONDS)
        current = self._state.token_key_version
        retired = (version for version, at in self._state.retired_token_keys.items() if at > since)
        versions = sorted({*retired, current, current + 1})
        return {"keys": [self._load(version)[1] for version in versions]}

    def _load(self, version: int) -> tuple[ec.EllipticCurvePrivateKey, dict[str, Any]]:
        if version not in self._loaded:
            key = ec.derive_private_key(int.from_bytes(self._keys.own(TOKEN_KEY, version)), _CURVE)
            public = ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
            key_id = digest("token key id", public["x"], public["y"]).hex()[:32]
            self._loaded[version] = key, public | {"kid": key_id, "use": "sig", "alg": ALGORITHM}
        return self._loaded[version]
