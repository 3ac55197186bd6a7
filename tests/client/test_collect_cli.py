import json

import pytest
from typer.testing import CliRunner

from keyvouch.cli import app
from keyvouch.collectors import system
from keyvouch_attest.errors import InputError
from keyvouch_attest.intent import device_nonce
from tests.client.guests.configfs import Kernel
from tests.client.guests.nvidia import Nvidia


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_other_commands_read_what_is_collected(keyvouch_sandbox, tmp_path):
    folder, policy = tmp_path / "evidence", tmp_path / "policy.toml"
    said = keyvouch_sandbox.run("evidence", "collect", folder).stdout
    assert said == f"wrote simulated snp evidence to {folder} (devices: 2)\n"
    assert json.loads(run("evidence", "verify", folder, "--json"))["genuine"]
    policy.write_text(run("policy", "draft", folder))
    run("policy", "check", policy, folder)


def test_a_real_guest_is_recorded_and_its_gpus_left_alone(
    keyvouch_session, tmp_path, tmp_path_factory, monkeypatch
):
    machine, folder = (
        keyvouch_session.machine.changed(certificate_table=True),
        tmp_path / "evidence",
    )
    monkeypatch.setattr(system, "THIS_SYSTEM", Kernel(tmp_path, machine).system)
    devices = Nvidia(tmp_path, tmp_path_factory.getbasetemp(), machine)
    said = json.loads(run("evidence", "collect", folder, "--json"))
    assert (said["cpu"], said["devices"], said["simulated"]) == ("snp", 2, False)
    assert devices.nvml.ready == 0
    roots = keyvouch_session.machine.directory
    verdict = run("evidence", "verify", folder, "--json", "--simulator", roots)
    claims = json.loads(verdict)["claims"]
    assert claims["cpu"]["report_data"] == said["report_data"]
    assert {device["nonce"] for device in claims["devices"]} == {said["device_nonce"]}


def test_the_nonce_decides_the_binding_but_is_never_an_intent(keyvouch_sandbox, tmp_path):
    def bound(name, *flags):
        return json.loads(run("evidence", "collect", tmp_path / name, "--json", *flags))

    plain, typed = bound("a", "--nonce", "c0ffee"), bound("b", "--nonce", " 0xC0 FF EE ")
    assert plain["device_nonce"] == typed["device_nonce"] != bound("c")["device_nonce"]
    assert plain["device_nonce"] != device_nonce(bytes.fromhex("c0ffee")).hex()


@pytest.mark.parametrize("nonce", ["", "abc", "xyz0", "00" * 1025])
def test_a_bad_nonce_writes_nothing(keyvouch_sandbox, tmp_path, nonce):
    with pytest.raises(InputError, match="--nonce must be 1 to 1024 bytes in hex"):
        run("evidence", "collect", tmp_path / "evidence", "--nonce", nonce)
    assert not list(tmp_path.iterdir())


def test_an_existing_folder_is_left_alone(keyvouch_sandbox, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        run("evidence", "collect", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
