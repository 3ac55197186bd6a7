"""One version of an owner's key, as owners, the broker and jobs hold it in memory."""

import hmac
from dataclasses import dataclass, field
from typing import NoReturn

from keyvouch_attest.framing import frame

KEY_BYTES = 32


@dataclass(frozen=True, order=True)
class KeyId:
    broker: str  # the fingerprint of the broker that keeps it
    name: str  # owner/key
    version: int  # from 1

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


@dataclass(frozen=True, eq=False)
class Key:
    id: KeyId
    test: bool
    secret: bytes = field(repr=False)

    def check_usable(self) -> None:
        """Called before each use, also of what was derived. A job's key raises past its lease."""

    def derive(self, label: str, *fields: bytes | str | int) -> bytes:
        """A secret for one purpose. The key itself is used for nothing else."""
        self.check_usable()
        context = frame(label, self.id.broker, self.id.name, self.id.version, self.test, *fields)
        return hmac.digest(self.secret, context, "sha256")

    @property
    def commitment(self) -> bytes:
        """What the owner signs, so that nobody can hand out another key under this name."""
        return self.derive("key commitment")

    def __reduce__(self) -> NoReturn:
        # A job that pickles its state into a checkpoint must not take its keys along.
        raise TypeError("a Keyvouch key cannot be pickled")
