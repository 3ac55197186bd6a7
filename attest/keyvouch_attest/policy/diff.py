"""How two policies differ in what they accept. Unless a loosening is listed, there is none."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from keyvouch_attest.policy.document import Policy
from keyvouch_attest.policy.fields import one_of
from keyvouch_attest.policy.gpus import GpuRules
from keyvouch_attest.policy.orders import Gain, order_of, unknown

Effect = Literal["loosened", "possibly loosened", "tightened", "possibly tightened"]
_Found = tuple[str, Gain]  # with its field

_MOST_RIVALS = 16  # the `[[cpu]]` entries that a changed one is compared with
_WORDING: dict[Effect, str] = {
    "loosened": "now accepts",
    "possibly loosened": "may now accept",
    "tightened": "no longer accepts",
    "possibly tightened": "may no longer accept",
}


@dataclass(frozen=True)
class Change:
    effect: Effect
    field: str  # an entry is numbered as in the policy that accepts more
    message: str
    values: tuple[str, ...]  # in full, where the message cuts the list short


def compare(old: Policy, new: Policy, now: datetime) -> list[Change]:
    """Loosenings first. What is already over, such as an expired waiver, does not count."""
    old, new = _from_now_on(old, now), _from_now_on(new, now)
    groups: dict[tuple[Effect, str, str], dict[str, None]] = defaultdict(dict)
    for field, gain in _policy_gains(old, new):
        effect: Effect = "loosened" if gain.certain else "possibly loosened"
        groups[effect, field, gain.what][gain.value] = None
    for field, gain in _policy_gains(new, old):
        effect = "tightened" if gain.certain else "possibly tightened"
        groups[effect, field, gain.what][gain.value] = None
    changes = []
    for (effect, field, what), found in groups.items():
        values = tuple(filter(None, found))
        message = f"{_WORDING[effect]} {what}" + (f" {one_of(values)}" if values else "")
        changes.append(Change(effect, field, message, values))
    return sorted(changes, key=lambda change: list(_WORDING).index(change.effect))


def _from_now_on(policy: Policy, now: datetime) -> Policy:
    start = policy.not_before
    return policy.model_copy(
        update={
            "waivers": tuple(waiver for waiver in policy.waivers if now < waiver.expires),
            "not_before": start if start and now < start else None,
        }
    )


def _policy_gains(base: Policy, other: Policy) -> Iterator[_Found]:
    yield from _gains("", base, other, skip=("cpu", "gpus", "accelerators"))
    yield from _cpu_gains(base.cpu, other.cpu)
    # Where either admits no GPU, the count says it all.
    idle = not (base.gpus.count[1] and other.gpus.count[1])
    skip = GpuRules.model_fields.keys() - {"count"} if idle else ()
    yield from _gains("gpus.", base.gpus, other.gpus, skip=skip)
    for kind in sorted({*base.accelerators, *other.accelerators}):
        if kind not in base.accelerators:
            yield f"accelerators.{kind}", Gain("machines with such devices", certain=False)
        elif kind not in other.accelerators:
            yield f"accelerators.{kind}", Gain("machines without such devices", certain=False)
        else:
            sections = base.accelerators[kind], other.accelerators[kind]
            yield from _gains(f"accelerators.{kind}.", *sections)


def _gains(prefix: str, base: Any, other: Any, skip: Collection[str] = ()) -> Iterator[_Found]:
    """Every field that the section declares, so that a new one cannot be missed."""
    if not isinstance(base, BaseModel):
        yield from ((prefix.rstrip("."), gain) for gain in unknown(base, other))
        return
    for name in type(base).model_fields:
        values = getattr(base, name), getattr(other, name)
        if name not in skip and values[0] != values[1]:
            yield from ((prefix + name, gain) for gain in order_of(type(base), name)(*values))


def _cpu_gains(base: Sequence[Any], other: Sequence[Any]) -> Iterator[_Found]:
    """Any one entry may match, so an entry gains nothing if it lies within one of the base's."""
    unchanged = set(map(_meaning, base))
    by_tee, ranks = defaultdict(list), dict.fromkeys((entry.tee for entry in other), 0)
    for entry in base:
        by_tee[entry.tee].append(entry)
    for number, entry in enumerate(other, 1):
        alike, start = by_tee[entry.tee], max(0, ranks[entry.tee] - _MOST_RIVALS // 2)
        ranks[entry.tee] += 1
        if not alike:
            yield f"cpu[{number}]", Gain(f"{entry.tee} machines")
        elif _meaning(entry) not in unchanged:
            rivals = alike[max(0, min(start, len(alike) - _MOST_RIVALS)) :][:_MOST_RIVALS]
            against = [list(_gains(f"cpu[{number}].", rival, entry)) for rival in rivals]
            # Several entries may together accept what no single one does.
            sure = set(against[0]).intersection(*against) if len(rivals) == len(alike) else ()
            for field, gain in min(against, key=len):
                yield field, gain._replace(certain=gain.certain and (field, gain) in sure)


def _meaning(value: Any) -> Hashable:
    if isinstance(value, BaseModel | Mapping):
        return frozenset((name, _meaning(item)) for name, item in dict(value).items())
    if isinstance(value, tuple | list):
        return tuple(map(_meaning, value))
    return value if isinstance(value, frozenset) else repr(value)
