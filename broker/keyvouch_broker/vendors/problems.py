"""Why an item did not arrive, and how long to wait before asking again."""

import random
from dataclasses import dataclass

UNAVAILABLE = "collateral.unavailable"
UNPUBLISHED = "collateral.unpublished"
REFUSED = "collateral.refused"

_random = random.SystemRandom()


@dataclass(frozen=True)
class Problem:
    rule: str
    message: str  # jobs see it, so it names no address


class FetchError(Exception):
    def __init__(self, rule: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(rule, message)


def jittered(seconds: float) -> float:
    """Or a fleet that came up together would be refreshed together, for ever."""
    return seconds * _random.uniform(0.8, 1.2)


def back_off(first_seconds: float, failures: int, *, doublings: int) -> float:
    return jittered(first_seconds * (1 << min(failures - 1, doublings)))
