"""The guide's commands, and the example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs.helpers import KEYVOUCH

PROJECT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.slow


def test_the_guides_commands_work(tmp_path):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (PROJECT / "docs/jobs.md").read_text())
    command = [*KEYVOUCH, "sandbox", "box", "--", "sh", "-ec", "".join(blocks)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "FOR ATTESTED EYES ONLY\nfor attested eyes only\n" in result.stdout
    assert re.search(r"files +2", result.stdout)


def test_a_killed_fine_tuning_resumes_to_the_same_weights(tmp_path):
    command = [sys.executable, PROJECT / "examples/finetune.py", "--tiny"]
    places = {"TMPDIR": str(tmp_path), "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=os.environ | places, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("ok: the canary is nowhere on disk\n")
