"""Peers pin old libraries, so each gets an environment of its own, made on first use."""

import subprocess
import sys
from pathlib import Path


def peer_python(name, *requirements):
    """The interpreter of an environment that has `requirements`."""
    home = Path(__file__).parents[1] / f".venv-{name}"
    python, ready = home / "bin" / "python", home / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        ready.touch()
    return python
