"""How a verifier says no."""

from collections.abc import Iterator
from contextlib import contextmanager

from keyvouch_attest.errors import Reason
from keyvouch_attest.evidence import NotGenuine


def refusal(rule: str, message: str, found: object = "") -> NotGenuine:
    return NotGenuine([Reason(rule, message, found=clipped(found))])


def clipped(value: object, limit: int = 160) -> str:
    """Evidence chooses this text, so it must not swell a log or a reply."""
    text = str(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


@contextmanager
def parsing(rule: str, what: str) -> Iterator[None]:
    """Libraries raise all sorts on hostile bytes; each means that the bytes are garbled."""
    try:
        yield
    except NotGenuine:
        raise
    except Exception as error:
        raise refusal(rule, f"{what} is garbled") from error
