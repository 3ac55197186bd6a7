"""`keyvouch doctor`, against the sandbox's broker and a stand-in for the guest's system."""

import json
import os
import socket
import time
from types import SimpleNamespace

import pytest

from keyvouch import doctor
from keyvouch.collectors.system import System
from keyvouch_attest.identity import Identity
from keyvouch_attest.profile import Profile
from keyvouch_attest.tlog.checkpoint import LogKey
from tests.broker.by_hand import entries
from tests.client.guests.configfs import NO_METADATA, Kernel
from tests.client.guests.nvidia import Nvidia
from tests.client.sealing import plant

NAMES = ["tee", "gpus", "broker", "clock", "collateral", "swap", "storage"]


@pytest.fixture
def root(tmp_path):
    """A system without swap, on which `tmp_path` passes for a tmpfs."""
    device = tmp_path.stat().st_dev
    mount = f"1 1 {os.major(device)}:{os.minor(device)} / / rw - tmpfs tmpfs rw\n"
    files = {"proc/self/mountinfo": mount.encode(), "proc/meminfo": b"MemAvailable: 4096 kB\n"}
    return plant(tmp_path / "root", files)


@pytest.fixture
def examine(keyvouch_session, root):
    def run(**changes):
        box, system = keyvouch_session, System(root, NO_METADATA)
        usual = {"profile": box.profile, "simulator": box.machine, "system": system}
        found = doctor.diagnose(**(usual | {"storage": root} | changes))
        assert [check.name for check in found.checks] == NAMES
        assert all(check.advice for check in found.checks if check.status == "failed")
        return found

    return run


def troubles(found):
    return {check.name: check.status for check in found.checks if check.status != "passed"}


def detail(found, name):
    return found.checks[NAMES.index(name)].detail


def test_a_sound_machine_passes_and_no_key_moves(examine, keyvouch_session):
    with keyvouch_session.member() as auditor:
        start = auditor.checkpoint.size
        found = examine()
        kinds = {entry.WhichOneof("kind") for entry in entries(auditor, start)}
    assert (troubles(found), found.exit_code, found.simulated) == ({}, 0, True)
    assert kinds - {"refusals"} == {"token"}
    assert detail(found, "gpus").startswith("SIMULATED 2 x")


@pytest.mark.parametrize(
    ("fault", "name", "rule"),
    [
        ("debug", "tee", "snp.debug"),
        ("bad-cpu-signature", "tee", "signature"),
        ("gpu-devtools", "gpus", "guest.gpu_devtools"),
        ("gpu-cc-off", "gpus", "guest.gpu_cc_off"),
    ],
)
def test_one_fault_fails_one_check(examine, keyvouch_session, fault, name, rule):
    found = examine(simulator=keyvouch_session.machine.spoiled(fault))
    assert (troubles(found), found.exit_code) == ({name: "failed", "collateral": "not made"}, 1)
    assert rule in detail(found, name)


def test_collateral_that_nobody_has_is_to_be_retried(examine, keyvouch_session, monkeypatch):
    monkeypatch.setattr(doctor, "_COLLATERAL_WAIT_SECONDS", 0)
    machine = keyvouch_session.machine.sibling(driver_version="570.11.22")
    found = examine(simulator=machine.spoiled("missing-rim"))
    assert (troubles(found), found.exit_code) == ({"collateral": "failed"}, 3)
    assert "RIM" in detail(found, "collateral")
    assert not troubles(examine(simulator=machine))


def test_the_broker_must_answer_and_be_the_right_one(examine, keyvouch_session, tmp_path):
    text, profile = keyvouch_session.profile.read_text(), Profile.load(keyvouch_session.profile)
    blind = {"broker": "failed", "clock": "not made", "collateral": "not made"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        (tmp_path / "gone").write_text(text.replace(profile.addresses[0], address))
        found = examine(profile=tmp_path / "gone")
    assert (troubles(found), found.exit_code) == (blind, 3)

    stranger = LogKey.of_broker(Identity.generate().public.signing_key)
    (tmp_path / "other").write_text(text.replace(profile.broker_key, str(stranger)))
    found = examine(profile=tmp_path / "other")
    assert (troubles(found), found.exit_code) == (blind, 1)
    assert "is not the broker in the profile" in detail(found, "broker")

    found = examine(profile=None)
    assert (troubles(found), found.exit_code) == (blind, 2)


@pytest.mark.parametrize(("skew", "words"), [(90, "ahead of"), (-90, "behind")])
def test_a_wrong_clock(examine, monkeypatch, skew, words):
    wrong = SimpleNamespace(time=lambda: time.time() + skew, monotonic=time.monotonic)
    monkeypatch.setattr(doctor, "time", wrong)
    found = examine()
    assert troubles(found) == {"clock": "failed"}
    assert words in detail(found, "clock")


def test_swap_and_storage_on_disk(examine, root):
    mounts = root / "proc/self/mountinfo"
    mounts.write_text(mounts.read_text().replace("tmpfs", "ext4"))
    (root / "proc/swaps").write_text("Filename Type\n/swapfile file\n")
    found = examine()
    assert (troubles(found), found.exit_code) == ({"swap": "failed", "storage": "failed"}, 1)
    assert "swapoff" in detail(found, "swap")
    assert "ext4" in detail(found, "storage")


def test_no_tee_is_never_taken_for_a_simulator(examine):
    found = examine(simulator=None)
    assert (troubles(found), found.simulated) == (
        {"tee": "failed", "collateral": "not made"},
        False,
    )
    assert "no TEE" in detail(found, "tee")


def test_a_guests_gpus_are_asked_but_not_made_ready(
    examine, keyvouch_session, root, tmp_path_factory
):
    machine = keyvouch_session.machine.changed(certificate_table=True)
    vm, devices = Kernel(root, machine), Nvidia(root, tmp_path_factory.getbasetemp(), machine)
    found = examine(simulator=None, system=vm.system)
    # Nobody named a simulator, so its roots are not trusted.
    assert "root" in detail(found, "tee")
    assert "root" in detail(found, "gpus")
    assert (found.exit_code, devices.nvml.ready) == (1, 0)


@pytest.mark.slow
def test_the_command_needs_no_identity(keyvouch_session, tmp_path, monkeypatch):
    box = keyvouch_session
    monkeypatch.setattr(box, "identity", tmp_path / "absent")
    shown = box.run("doctor", "--storage", tmp_path / "absent", check=False)
    assert (shown.returncode, shown.stderr) == (1, "")
    assert "SIMULATED" in shown.stdout.splitlines()[0]
    assert "FAILED    storage" in shown.stdout
    found = json.loads(box.run("doctor", "--json", check=False, faults=["debug"]).stdout)
    assert (found["passed"], found["simulated"]) == (False, True)
    assert found["checks"][0]["reasons"][0]["rule"] == "snp.debug"
