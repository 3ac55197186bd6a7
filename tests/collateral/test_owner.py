"""From a bare guest to a policy, with no broker."""

import json
import os
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from keyvouch import policies
from keyvouch.cli import app
from keyvouch.collectors import system
from keyvouch_attest.evidence_dir import write_evidence
from tests.client.guests.azure import SNP, TDX, AzureVm, Swtpm
from tests.client.guests.configfs import Kernel
from tests.client.guests.nvidia import Nvidia
from tests.collateral.mocks import Bare
from tests.collateral.sites import command, eventually, mirror_file, trusting


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, ""), result.output
    return result.stdout


@pytest.fixture
def fetch(vendors, tmp_path):
    """The command that completes the folder `bare` as `whole`."""
    config = mirror_file(tmp_path / "mirror.toml", vendors)
    options = ("--config", config, "--simulator", tmp_path / "simulator")
    folders = (tmp_path / "bare", "--complete", tmp_path / "whole")
    return ("admin", "collateral", "fetch", *folders, *options)


@pytest.fixture
def bare_evidence(vendors, machine, tmp_path):
    vendors.publish(machine.save(tmp_path / "simulator"), trusting(machine))
    write_evidence(tmp_path / "bare", policies.gather([], Bare(machine)))


@pytest.fixture
def walk(fetch, vendors, tmp_path, monkeypatch):
    def documented_steps(stand_in, guest):
        bare, whole, policy = (tmp_path / name for name in ("bare", "whole", "policy.toml"))
        simulator = ("--simulator", guest.save(tmp_path / "simulator").directory)
        vendors.publish(guest, trusting(guest))
        monkeypatch.setattr(system, "THIS_SYSTEM", stand_in)
        run("evidence", "collect", bare)
        early = CliRunner().invoke(app, list(map(str, ("policy", "draft", bare, *simulator))))
        assert "keyvouch admin collateral fetch" in str(early.exception or early.stderr)
        run(*fetch)
        assert json.loads(run("evidence", "verify", whole, "--json", *simulator))["genuine"]
        policy.write_text(run("policy", "draft", whole, *simulator))
        run("policy", "check", policy, whole)

    return documented_steps


@pytest.mark.parametrize("tee", ["snp", pytest.param("tdx", marks=pytest.mark.slow)])
def test_a_guest_with_gpus(tee, walk, machine, tmp_path, tmp_path_factory):
    guest = machine.changed(tee=tee)
    kernel = Kernel(tmp_path, guest, {"snp": "sev_guest", "tdx": "tdx_guest"}[tee])
    if tee == "tdx":
        log = tmp_path / "sys/firmware/acpi/tables/data/CCEL"
        log.parent.mkdir(parents=True)
        log.write_bytes(guest.report_cpu(bytes(64)).attachments["ccel.bin"])
    _driver = Nvidia(tmp_path, tmp_path_factory.getbasetemp(), guest)
    walk(kernel.system, guest)


@pytest.mark.slow
@pytest.mark.parametrize(("tee", "report_type"), [("snp", SNP), ("tdx", TDX)])
def test_an_azure_guest(tee, report_type, walk, machine, tmp_path, tmp_path_factory):
    guest = machine.changed(tee=tee, gpus=0)
    with (
        Swtpm.running(tmp_path_factory.mktemp("tpm")) as tpm,
        AzureVm(tmp_path, tpm, guest, report_type) as vm,
    ):
        walk(vm.system, guest)


@pytest.mark.slow
def test_an_outage_writes_nothing(bare_evidence, fetch, vendors, tmp_path):
    vendors.down = True
    result = command(*fetch)
    assert (result.returncode, (tmp_path / "whole").exists()) == (3, False)
    assert "HTTP 503" in result.stdout


@pytest.mark.slow
def test_a_folder_in_use_is_refused_before_anything_is_fetched(
    bare_evidence, fetch, vendors, tmp_path
):
    (tmp_path / "whole/notes").mkdir(parents=True)
    result = command(*fetch)
    assert (result.returncode, vendors.heard) == (2, [])
    assert "already exists" in result.stderr


@pytest.mark.slow
def test_an_interrupt_prints_no_traceback(bare_evidence, fetch, vendors, tmp_path):
    mirror_file(tmp_path / "mirror.toml", vendors, retry_seconds=60)
    vendors.down = True
    words = [sys.executable, "-m", "keyvouch", *fetch]
    with subprocess.Popen(words, stderr=subprocess.PIPE, process_group=0) as process:
        eventually(lambda: vendors.heard)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 130
