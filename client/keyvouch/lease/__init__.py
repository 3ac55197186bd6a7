"""Leases: how long a job may use its keys, and how it hears that it must stop."""

from keyvouch_attest.errors import InputError, ReasonedError

DEFAULT_GRACE = 60.0
EXPIRED = "lease.expired"


class LeaseEnded(ReasonedError):
    """A renewal was denied, or none succeeded in time. `reasons` says which."""

    headline = "the lease has ended"


def check_seconds(name: str, seconds: float | None) -> None:
    if seconds is not None and not seconds >= 0:
        raise InputError(f"{name} must be a number of seconds from 0 up, and not {seconds}")
