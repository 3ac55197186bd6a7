"""What a release and a token share: running a decision, and keeping the collateral it verified."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from keyvouch_attest.decision import Decision
from keyvouch_attest.errors import Denied, Reason, RetryLater
from keyvouch_attest.evidence import Collateral
from keyvouch_attest.machine import VerifiedMachine
from keyvouch_broker import clock
from keyvouch_broker.core import Broker
from keyvouch_broker.ledger import Write
from keyvouch_broker.records import Objects
from keyvouch_proto.v1.log_pb2 import Entry


@dataclass(frozen=True)
class Judged:
    """A final verdict on genuine, bound evidence."""

    time_ms: int
    decision: Decision
    machine: VerifiedMachine
    recheck_revocations: Callable[[], None]


def judge(broker: Broker, decide: Callable[..., Decision]) -> Judged:
    """`decide` takes `now` and `stored`. Refusals that no machine can be blamed for are raised."""
    cache = broker.ledger.collateral
    time_ms, revocations_seen = clock.now_ms(), cache.revocations_seen
    decision = decide(now=clock.moment(time_ms), stored=cache.bodies)
    keep(broker, decision.collateral)
    appraisal = decision.appraisal
    if decision.machine is None:
        raise Denied(for_job(appraisal.denials))
    if appraisal.pending and not appraisal.denials:
        raise RetryLater(for_job(appraisal.pending))

    def recheck_revocations() -> None:
        if cache.revoked_since(revocations_seen, decision.collateral):
            raise changed("a revocation")

    return Judged(time_ms, decision, decision.machine, recheck_revocations)


def keep(broker: Broker, verified: tuple[Collateral, ...]) -> None:
    broker.ledger.collateral.learn(verified)
    for item in verified:
        if item.permanent and item.revokes:
            with contextlib.suppress(Denied):
                _log_revocation(broker, item)


def changed(what: str) -> RetryLater:
    message = f"{what} arrived while the request was being judged"
    return RetryLater([Reason("broker.changed", message)])


def for_job(reasons: Iterable[Reason]) -> list[Reason]:
    """A job learns which rule failed and its own value, but not the policy."""
    return [replace(reason, expected="") for reason in reasons]


def _log_revocation(broker: Broker, item: Collateral) -> None:
    """In the log, a revocation is under the head's MAC and cannot be quietly deleted."""

    def recheck() -> None:
        if item.body in broker.ledger.state.revocations.get(item.slot, ()):
            raise Denied([Reason("revocation.known", "the revocation is already logged")])

    recheck()
    objects = Objects()
    revocation = Entry.Revocation(slot=item.slot, collateral=objects.add(item.body))
    entry = Entry(time_ms=clock.now_ms(), revocation=revocation)
    broker.writer.submit(Write(entry, objects, recheck=recheck)).result()
