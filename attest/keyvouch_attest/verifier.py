"""The one way in to every vendor's verifier."""

from collections.abc import Callable

from keyvouch_attest.evidence import Part, Trust, Verified
from keyvouch_attest.layouts import LAYOUTS, MOST_ATTACHMENTS
from keyvouch_attest.nvidia import verify_nvidia
from keyvouch_attest.pki.cache import clear_caches
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import clipped, refusal
from keyvouch_attest.snp import verify_snp

__all__ = ["clear_caches", "verify", "verify_within"]

_VERIFIERS: dict[str, Callable[[Part, Inquiry], Verified]] = {
    "snp": verify_snp,
    "nvidia": verify_nvidia,
}


def verify(part: Part, trust: Trust) -> Verified:
    """Return what the vendor has signed, or raise NotGenuine. Any thread may call this."""
    return verify_within(part, Inquiry(trust))


def verify_within(part: Part, inquiry: Inquiry) -> Verified:
    """Verify one of a machine's parts."""
    if part.kind not in _VERIFIERS:
        raise refusal("evidence.unknown_kind", "unknown kind of evidence", repr(part.kind))
    if len(part.attachments) > MOST_ATTACHMENTS:
        message = f"a part has more than {MOST_ATTACHMENTS} attachments"
        raise refusal("evidence.too_large", message, len(part.attachments))
    names = tuple(part.attachments)
    limits = inquiry.once(("limits", part.kind, names), _limits, part.kind, names)
    for (name, body), limit in zip(part.attachments.items(), limits, strict=True):
        if len(body) > limit:
            message = f"{clipped(name)} is over the limit of {limit:,} bytes"
            raise refusal("evidence.too_large", message, len(body))
    return _VERIFIERS[part.kind](part, inquiry)


def _limits(kind: str, names: tuple[str, ...]) -> list[int]:
    limits = []
    for name in names:
        limit = LAYOUTS[kind].limit(name)
        if limit is None:
            message = f"{kind} evidence has no such attachment"
            raise refusal("evidence.unknown_attachment", message, repr(name))
        limits.append(limit)
    return limits
