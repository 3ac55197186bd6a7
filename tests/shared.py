"""Real evidence and public vectors. They are other people's data, kept beside the checkout."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def require(present, what):
    """Skip where something from outside is absent, except in CI, where that is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is absent")


def shared(relative):
    path = SHARED / relative
    require(path.exists(), f"../shared/{relative}")
    return path
