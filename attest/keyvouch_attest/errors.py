"""Keyvouch's errors, sorted by what the caller does next: fix the input, give up, or retry."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self


@dataclass(frozen=True)
class Reason:
    """One failed rule. `expected` holds policy values, which only owners and auditors see."""

    rule: str
    message: str
    found: str = ""
    expected: str = ""
    subject: str = ""  # the part of the machine, such as "cpu" or "device 3"
    key: str = ""  # the key whose policy holds the rule

    def about(self, subject: str) -> Self:
        return replace(self, subject=subject)

    def __str__(self) -> str:
        place = "".join(f"{name}: " for name in (self.key, self.subject) if name)
        values = (("found", self.found), ("expected", self.expected))
        details = "; ".join(f"{label} {value}" for label, value in values if value)
        return f"{place}{self.message}{f' ({details})' if details else ''} [{self.rule}]"


class KeyvouchError(Exception):
    """The base of every error that Keyvouch raises on purpose."""

    exit_code: ClassVar[int] = 1


class InputError(KeyvouchError):
    """The caller's arguments, files or settings are wrong."""

    exit_code = 2


class VerificationError(KeyvouchError):
    """Something signed or sealed is not authentic: a file, a reply, a log."""


class ReasonedError(KeyvouchError):
    """An error that lists every rule that failed."""

    headline: ClassVar[str]

    def __init__(self, reasons: Iterable[Reason]) -> None:
        self.reasons = tuple(reasons)
        super().__init__(self.reasons)

    @property
    def rules(self) -> set[str]:
        return {reason.rule for reason in self.reasons}

    def __str__(self) -> str:
        return f"{self.headline}: " + "; ".join(map(str, self.reasons))


class Denied(ReasonedError):
    """The request is not allowed, and asking again will not help."""

    headline = "denied"


class RetryLater(ReasonedError):
    """The broker is unreachable or busy, or lacks current vendor collateral."""

    exit_code = 3
    headline = "retry later"
