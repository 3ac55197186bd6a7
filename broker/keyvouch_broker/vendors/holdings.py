"""What a fetcher holds and wants, for an operator to read or to carry elsewhere."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime

from keyvouch_attest.bundles import Item
from keyvouch_attest.evidence import Collateral
from keyvouch_attest.wants import Want
from keyvouch_broker.vendors.agenda import Task
from keyvouch_broker.vendors.fetcher import Fetcher
from keyvouch_proto.v1.collateral_pb2 import CollateralStatus


def item_of(fetcher: Fetcher, want: Want) -> Item:
    return Item(want, fetcher.bodies(want))


def statuses(fetcher: Fetcher, tasks: Iterable[Task], now: datetime) -> list[CollateralStatus]:
    return [_status(fetcher, task, now) for task in tasks]


def expiry(held: Sequence[Collateral]) -> datetime | None:
    return max((each.expires_at for each in held if each.expires_at), default=None)


def _status(fetcher: Fetcher, task: Task, now: datetime) -> CollateralStatus:
    want, held = task.want, fetcher.held(task.want)
    end = expiry(held)
    if revoking := [each for each in held if each.revokes]:
        state = "revokes" if any(each.permanent for each in revoking) else "holds"
    else:
        state = "wanted" if end is None else "current" if now <= end else "expired"
    error = task.problem.message if task.problem else ""
    if state in ("wanted", "expired") and not fetcher.fetches(want):
        error = "no service is set to fetch it from"
    return CollateralStatus(
        kind=want.kind,
        name=want.name,
        state=state,
        expires_ms=int(end.timestamp() * 1000) if end else 0,
        next_fetch_ms=0 if math.isinf(task.due) else int(task.due * 1000),
        error=error,
        simulated=bool(want.simulator_roots),
    )
