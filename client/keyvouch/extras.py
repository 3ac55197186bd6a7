"""Libraries that Keyvouch works with, but does not install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(*packages: str) -> Iterator[None]:
    """Around imports: if one of `packages` is missing, say how to install them."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (missing := (error.name or "").partition(".")[0]) not in packages:
            raise
        raise ModuleNotFoundError(
            f"this part of Keyvouch needs {missing}: pip install {' '.join(packages)}", name=missing
        ) from None
