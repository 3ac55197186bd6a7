"""`keyvouch seal`, `unseal` and `inspect` as real processes, with recipients and no broker."""

import json
import os
import resource
import subprocess
import sys

import pytest

from keyvouch.sealed import seal
from keyvouch_attest.identity import Identity
from tests.client.sealing import SEGMENT, flip, job_with, noise, plant, snapshot, write

FILES = {"config.json": b"{}", "weights/part one.bin": noise(3 * SEGMENT)}


def keyvouch(*arguments, **options):
    environment = {name: value for name, value in os.environ.items() if "KEYVOUCH" not in name}
    command = [sys.executable, "-c", "from keyvouch.cli import main; main()", *arguments]
    options = {"env": environment | {"KEYVOUCH_IDENTITY": "me"}, "timeout": 60} | options
    return subprocess.run(command, capture_output=True, text=True, **options)


def succeeds(*arguments):
    result = keyvouch(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.fixture(autouse=True)
def me(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    identity = Identity.generate()
    identity.save(tmp_path / "me")
    Identity.generate().save(tmp_path / "other")
    seal(plant(tmp_path / "model", FILES), "model.sealed", recipients=[identity.public])
    seal("model/weights/part one.bin", "file.sealed", recipients=[identity.public])
    return identity.public.fingerprint


def test_seal_inspect_and_unseal_a_folder(tmp_path, me):
    sealed = json.loads(succeeds("seal", "model", "new", "--to=me.pub", "--to=other.pub", "--json"))
    assert (sealed["kind"], sealed["files"], sealed["size"]) == ("directory", 2, 3 * SEGMENT + 2)
    assert sealed["recipients"][0] == me
    assert json.loads(succeeds("inspect", "new", "--json")) == sealed | {"authenticated": False}
    shown = succeeds("unseal", "new", "out", "--id", sealed["id"], "--identity", "other")
    assert sealed["id"] in shown
    assert "anyone can seal to a recipient" in shown
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "model")


def test_force_replaces_a_file(tmp_path):
    succeeds("seal", "model/config.json", "file.sealed", "--to", "me.pub", "--force")
    plant(tmp_path, {"out": b"old"})
    succeeds("unseal", "file.sealed", "out", "--force")
    assert (tmp_path / "out").read_bytes() == b"{}"
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600


def test_inspect_shows_keys_marks_and_names_as_text():
    name = write(job_with(simulated=True), "ckpt\x1b[2J", b"state")
    shown = succeeds("inspect", name)
    for part in ("ckpt\\x1b[2J", "unauthenticated", "acme/gpt2@1 (test key)", "simulated machine"):
        assert part in shown
    keys = json.loads(succeeds("inspect", name, "--json"))["keys"]
    assert keys == [{"broker": "b" * 64, "name": "acme/gpt2", "version": 1, "test": True}]


def assert_refused(home, command, code, cause, **options):
    before = snapshot(home)
    result = keyvouch(*command.split(), **options)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (code, "", 1)
    assert cause in result.stderr
    assert snapshot(home) == before


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("seal model out", 2, "--key NAME or --to FILE"),
        ("seal model out --key acme/gpt2@x", 2, "no valid version"),
        ("seal model out --key ../gpt2", 2, "not a key name"),
        ("seal absent out --key acme/gpt2", 2, "absent: No such file"),  # before any broker
        ("seal model/config.json new/ --to me.pub", 2, "new/ is a folder"),
        ("seal model out --to me", 2, "it is the private one"),
        ("seal model model.sealed --to me.pub", 2, "--force"),
        ("inspect model/config.json", 2, "not a sealed file"),
        ("unseal model out", 2, "not a sealed directory"),
        ("unseal model.sealed out --identity other", 1, "sealed to other recipients"),
        (f"unseal model.sealed out --id {'0' * 64}", 1, "not the pinned"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tmp_path, command, code, cause):
    assert_refused(tmp_path, command, code, cause)


@pytest.mark.parametrize(
    ("offset", "code", "cause"), [(8, 2, "format version 257"), (2 * SEGMENT, 1, "altered")]
)
def test_a_spoilt_file_leaves_the_destination_as_it_was(tmp_path, offset, code, cause):
    flip(tmp_path / "file.sealed", offset)
    assert_refused(tmp_path, "unseal file.sealed model/config.json --force", code, cause)


@pytest.mark.parametrize("command", ["seal model out --to me.pub", "unseal model.sealed out"])
def test_a_full_disk_leaves_nothing(tmp_path, command):
    def limit_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (SEGMENT, SEGMENT))

    cause = "out/weights/part one.bin: File too large"
    assert_refused(tmp_path, command, 2, cause, preexec_fn=limit_size)
