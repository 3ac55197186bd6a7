"""Hardware that another package adds, and the cost of platforms that are not used."""

import importlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import keyvouch
from keyvouch.testing import Sandbox
from keyvouch_attest import platforms
from keyvouch_attest.errors import Denied, InputError
from keyvouch_attest.evidence import Evidence, Machine
from keyvouch_attest.evidence_dir import write_evidence
from keyvouch_attest.policy import Policy
from tests.recorded import answer, flipped
from tests.shared import shared

PACKAGE = Path(__file__).with_name("abacus")
SECTION = "\n[accelerators.abacus]\ncount = 2\nmin_firmware = 5\n"


class WithDevices(Machine):
    def __init__(self, machine, devices):
        self.machine, self.devices = machine, devices

    def gpu_state(self):
        return self.machine.gpu_state()

    def report_devices(self, nonce):
        return (*self.machine.report_devices(nonce), *self.devices(nonce))

    def report_cpu(self, report_data):
        return self.machine.report_cpu(report_data)


@pytest.fixture(scope="module")
def abacus():
    """Installed, for this process and those that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(PACKAGE))
        patch.syspath_prepend(PACKAGE)
        patch.setattr(platforms, "_by_kind", dict(platforms._by_kind))
        platforms._installed.cache_clear()
        yield importlib.import_module("abacus")
    platforms._installed.cache_clear()


@pytest.fixture(scope="module")
def box(abacus, tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("box"), gpus=1) as sandbox:
        yield sandbox


def refusals(box, key, devices):
    machine = WithDevices(box.machine, devices)
    try:
        keyvouch.attest([key], profile=box.profile, simulator=machine, timeout=0).close()
    except Denied as denial:
        return denial.rules
    return set()


def test_a_key_is_released_to_a_made_up_accelerator(abacus, box):
    key, report = box.create_key("dev/sums", box.draft_policy() + SECTION), abacus.report

    def beside_a_good_one(second):
        return refusals(box, key, lambda nonce: [report(nonce, 1, 5), second(nonce)])

    def forged(nonce):
        part = report(nonce, 2, 4)
        return replace(part, report=flipped(part.report, 40))

    assert beside_a_good_one(lambda nonce: report(nonce, 2, 5)) == set()
    assert beside_a_good_one(lambda nonce: report(nonce, 2, 4)) == {"abacus.firmware"}
    assert beside_a_good_one(lambda nonce: report(nonce, 1, 5)) == {"devices.duplicate"}
    assert beside_a_good_one(lambda nonce: report(bytes(32), 2, 5)) == {"devices.nonce"}
    assert beside_a_good_one(forged) == {"abacus.signature"}
    assert refusals(box, key, lambda nonce: []) == {"abacus.count"}


def test_a_device_without_a_section_is_denied(abacus, box):
    key = box.create_key("dev/no-sums")
    assert refusals(box, key, lambda nonce: []) == set()
    assert refusals(box, key, lambda nonce: [abacus.report(nonce, 1, 5)]) == {"policy.accelerator"}


def test_the_commands_know_it(abacus, box, tmp_path):
    devices = tuple(abacus.report(bytes(32), serial, 5) for serial in (1, 2))
    write_evidence(tmp_path, Evidence(box.machine.report_cpu(bytes(64)), devices))
    assert box.run("policy", "draft", tmp_path).stdout.endswith(SECTION)


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        (SECTION.replace("abacus", "slide-rule"), "supports the accelerator 'slide-rule'"),
        (SECTION.replace("abacus", "nvidia"), "go in [gpus]"),
        (SECTION.replace("count = 2", ""), "accelerators.abacus.count must be stated"),
        (SECTION.replace("count", "cuont"), "did you mean 'count'"),
    ],
)
def test_a_mistake_in_a_section_is_named(box, section, cause):
    with pytest.raises(InputError) as caught:
        Policy.parse(box.draft_policy() + section)
    assert cause in str(caught.value)


def test_only_the_verifier_in_use_is_imported(abacus):
    name = "tdx/v4-uptodate"
    script = f"""
import json, sys
from datetime import datetime
from pathlib import Path
from keyvouch_attest.evidence import Evidence, Part, Trust
from keyvouch_attest.machine import verify_machine
from keyvouch_attest.policy import Policy, draft_policy
files = {{path.name: path.read_bytes() for path in Path(sys.argv[1]).iterdir()}}
del files["case.json"]
trust = Trust(datetime.fromisoformat("{answer(name)["at"]}"))
machine = verify_machine(Evidence(Part("tdx", files.pop("quote.bin"), files)), trust)
assert Policy.parse(draft_policy(machine)).appraise(machine, trust.now).passed
print(json.dumps(list(sys.modules)))
"""
    command = [sys.executable, "-c", script, shared(f"evidence/{name}")]
    modules = set(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
    verifiers = {f"keyvouch_attest.{each}.verify" for each in ("snp", "nvidia", "azure", "tdx")}
    assert modules & {*verifiers, "abacus", "lxml"} == {"keyvouch_attest.tdx.verify"}
