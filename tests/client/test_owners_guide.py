"""The commands in docs/owners.md, as a reader would type them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from keyvouch.testing import Sandbox

GUIDE = Path(__file__).parents[2] / "docs" / "owners.md"


@pytest.mark.slow
def test_the_guide_runs_from_top_to_bottom(tmp_path):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    (home := tmp_path / "home").mkdir()
    with Sandbox(tmp_path / "box") as box:
        search = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(
            ["/bin/bash", "-euc", script],
            cwd=home,
            env=os.environ | box.environment | search,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        old = box.run(
            "unseal",
            home / "model.sealed",
            home / "x",
            "--identity",
            home / "acme.identity",
            check=False,
        )
    assert (old.returncode, "may be revoked" in old.stderr) == (1, True)
    for folder in ("still-opens", "opens-too", "for-me", "recovered"):
        assert (home / folder / "weights.txt").read_text() == "weights\n"
    assert "that is:\n  model.sealed\n" in result.stdout
    assert re.search(r"acme/model +2 +1 +frozen", result.stdout)
    assert re.search(r"freeze +acme .* laptop stolen", result.stdout)
