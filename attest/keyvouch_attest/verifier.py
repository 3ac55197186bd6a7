"""The one way in to every vendor's verifier."""

from functools import lru_cache
from operator import gt

from keyvouch_attest.evidence import Part, Trust, Verified
from keyvouch_attest.layouts import MOST_ATTACHMENTS
from keyvouch_attest.pki.cache import clear_caches
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import clipped, refusal
from keyvouch_attest.platforms import Platform, find_platform

__all__ = ["clear_caches", "platform_for", "verify"]


def verify(part: Part, trust: Trust) -> Verified:
    """Return what the vendor has signed, or raise NotGenuine. Any thread may call this."""
    return platform_for(part).verify(part, trust, Inquiry(trust))


def platform_for(part: Part) -> Platform[Verified]:
    """Its platform, if the part holds only the files that belong, at sizes that are allowed."""
    platform: Platform[Verified] | None = find_platform(part.kind)
    if platform is None:
        raise refusal("evidence.unknown_kind", "unknown kind of evidence", repr(part.kind))
    if len(part.attachments) > MOST_ATTACHMENTS:
        message = f"a part has more than {MOST_ATTACHMENTS} attachments"
        raise refusal("evidence.too_large", message, len(part.attachments))
    limits = _limits(platform, tuple(part.attachments))
    if any(map(gt, map(len, part.attachments.values()), limits)):
        for (name, body), limit in zip(part.attachments.items(), limits, strict=True):
            if len(body) > limit:
                message = f"{clipped(name)} is over the limit of {limit:,} bytes"
                raise refusal("evidence.too_large", message, len(body))
    return platform


@lru_cache(256)  # most parts name their files alike
def _limits(platform: Platform[Verified], names: tuple[str, ...]) -> list[int]:
    limits = []
    for name in names:
        limit = platform.layout.limit(name)
        if limit is None:
            message = f"{platform.kind} evidence has no such attachment"
            raise refusal("evidence.unknown_attachment", message, repr(name))
        limits.append(limit)
    return limits
