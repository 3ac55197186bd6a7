"""Choosing a sandbox's machine on the command line."""

import subprocess
import sys

import pytest

from keyvouch_attest.sim import SimulatedMachine

JOB = """
import keyvouch, sys
from keyvouch.sandbox.box import Sandbox
box = Sandbox("box")
box.machine = machine = keyvouch.collection.find_machine(None)
with keyvouch.attest([box.create_key(sys.argv[1])]):
    print(machine.tee, machine.gpus, len(machine.report_devices(bytes(32))))
"""


def sandbox(folder, *arguments):
    command = [sys.executable, "-m", "keyvouch", "sandbox", "box", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.slow
def test_one_sandbox_moves_between_platforms(tmp_path):
    steps = {
        "--tee TDX --ppcie": "tdx 8 12",
        "--tee azure-snp --gpu blackwell": "azure-snp 8 8",
    }
    for number, (options, expected) in enumerate(steps.items()):
        result = sandbox(
            tmp_path, *options.split(), "--", sys.executable, "-c", JOB, f"dev/k{number}"
        )
        assert (result.returncode, result.stdout.strip()) == (0, expected), result.stderr
    assert SimulatedMachine.load(tmp_path / "box/machine").tee == "azure-snp"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--tee sgx", "tee must be one of snp, tdx, azure-snp, azure-tdx, not 'sgx'"),
        ("--fault wrong-pcrs", "did you mean wrong-pcr? The choices are debug, "),
        ("--ppcie --gpus 4", "ppcie needs gpus = 8, not 4"),
    ],
)
def test_a_mistyped_choice_makes_nothing(options, cause, tmp_path):
    result = sandbox(tmp_path, *options.split())
    (line,) = result.stderr.splitlines()
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in line
