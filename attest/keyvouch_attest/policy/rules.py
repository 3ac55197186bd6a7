"""The shapes of rule that every platform's section uses."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from keyvouch_attest.errors import Reason
from keyvouch_attest.policy.fields import one_of


def among(rule: str, what: str, found: str, allowed: Collection[str] | None) -> Iterator[Reason]:
    """`allowed` is None where the policy says "any"."""
    if allowed is not None and found not in allowed:
        yield Reason(rule, f"{what} is not allowed", found or "none", one_of(allowed))


def listed(rule: str, what: str, found: str, named: Mapping[str, str] | None) -> Iterator[Reason]:
    if named is not None and found not in named.values():
        allowed = one_of(f"{name} = {identity}" for name, identity in named.items())
        yield Reason(rule, f"{what} is not listed", found or "no hardware id", allowed)


def at_least(rule: str, what: str, found: int, least: int) -> Iterator[Reason]:
    if found < least:
        yield Reason(rule, f"{what} is too old", str(found), f">= {least}")


def closest(alternatives: Iterable[Iterable[Reason]]) -> list[Reason]:
    """Any one alternative may match. If none does, the one with the fewest failures speaks."""
    return min(map(list, alternatives), key=len)
