import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from keyvouch.collection import collect
from keyvouch.collectors import azure
from keyvouch.collectors.guest import find_guest
from keyvouch_attest.errors import InputError, KeyvouchError, RetryLater
from keyvouch_attest.intent import report_data
from tests.client.guests.azure import ASSET_TAG, SNP, TDX, TRUSTED_LAUNCH, AzureVm, Swtpm
from tests.client.guests.checks import INTENT, collect_and_verify
from tests.shared import shared

OWN_FILES = {"hcl-report.bin", "tpm-signature.bin", "pcrs.json"}


@pytest.fixture(scope="module")
def tpm(tmp_path_factory):
    with Swtpm.running(tmp_path_factory.mktemp("tpm")) as running:
        yield running


@pytest.fixture
def vm(tmp_path, tpm, keyvouch_session, monkeypatch):
    monkeypatch.setattr(azure, "_POLL_SECONDS", 0)
    with AzureVm(tmp_path, tpm, keyvouch_session.machine.changed(gpus=0)) as running:
        yield running


@pytest.fixture
def tdx_vm(vm):
    vm.machine, vm.report_type = vm.machine.changed(tee="tdx"), TDX
    return vm


def check(vm):
    evidence, _ = collect_and_verify(find_guest(vm.system), vm.machine)
    user_data = report_data(INTENT, ()).hex().upper().encode()
    assert user_data in evidence.cpu.attachments["hcl-report.bin"]
    return evidence.cpu


def test_snp_evidence_verifies_whatever_the_environment_says(vm, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        monkeypatch.setenv("TPM2TOOLS_TCTI", "device:/nonexistent")
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "")
        part = check(vm)
    assert (part.kind, set(part.attachments)) == (
        "azure-snp",
        OWN_FILES | {"vcek.der", "chain.pem"},
    )
    assert list(json.loads(part.attachments["pcrs.json"])["sha256"]) == list(map(str, range(24)))


def test_tdx_evidence_verifies(tdx_vm):
    part = check(tdx_vm)
    assert (part.kind, set(part.attachments)) == ("azure-tdx", OWN_FILES | {"td-quote.bin"})


@pytest.mark.parametrize(
    "hindrance", ["reads_before_renewal", "torn_reports", "extensions_after_quotes"]
)
def test_a_stale_or_inconsistent_reading_is_taken_again(vm, hindrance):
    setattr(vm, hindrance, 1)
    check(vm)
    assert getattr(vm, hindrance) == 0


@pytest.mark.parametrize(
    ("hindrance", "rule"),
    [
        ("reads_before_renewal", "guest.report_stale"),
        ("extensions_after_quotes", "guest.pcrs_moving"),
    ],
)
def test_one_that_never_settles_is_retried_later(vm, monkeypatch, hindrance, rule):
    monkeypatch.setattr(azure, "_RENEWAL_SECONDS", 0.1)
    setattr(vm, hindrance, 1000)
    with pytest.raises(RetryLater) as refusal:
        collect(find_guest(vm.system), INTENT)
    assert refusal.value.rules == {rule}


def test_jobs_take_turns_at_the_shared_index(vm):
    bindings = [bytes([number]) * 64 for number in (1, 2)]
    with ThreadPoolExecutor() as pool:
        parts = list(pool.map(find_guest(vm.system).report_cpu, bindings))
    for binding, part in zip(bindings, parts, strict=True):
        assert binding[:32] in part.report
        assert binding.hex().encode() in part.attachments["hcl-report.bin"]


@pytest.mark.parametrize(("status", "fields"), [(503, {}), (200, {"tcbm": "00"})])
def test_an_absent_or_outdated_vcek_is_left_to_the_broker(vm, status, fields):
    vm.http_status, vm.changed_fields = status, fields
    assert set(collect(find_guest(vm.system), INTENT).cpu.attachments) == OWN_FILES


@pytest.mark.parametrize(
    ("status", "fields", "cause"),
    [
        (302, {}, "HTTP status 302"),
        (200, {"quote": None}, "TypeError"),
        (200, {"quote": "A" * 300_000}, "over 262,144 bytes"),
    ],
)
def test_no_td_quote_is_retried_later(tdx_vm, status, fields, cause):
    tdx_vm.http_status, tdx_vm.changed_fields = status, fields
    with pytest.raises(RetryLater, match=f"no TD quote.*{cause}"):
        collect(find_guest(tdx_vm.system), INTENT)
    assert tdx_vm.requests == ["/acc/tdquote"]


def test_metadata_is_asked_only_in_a_confidential_azure_vm(vm):
    guest = find_guest(vm.system)
    vm.report_type = TRUSTED_LAUNCH
    with pytest.raises(InputError, match=r"no TEE.*type 3"):
        collect(guest, INTENT)
    (vm.system.root / ASSET_TAG).write_text("Default string\n")
    with pytest.raises(InputError, match="no TEE"):
        find_guest(vm.system)
    assert vm.requests == []


def test_missing_tools_and_rights_are_named(vm, monkeypatch):
    (vm.system.root / "usr/bin/tpm2_getcap").unlink()
    with pytest.raises(InputError, match="apt-get install tpm2-tools"):
        find_guest(vm.system)

    def open_as_user(path, *arguments, real=Path.open, **options):
        if path.name == "tpmrm0":
            raise PermissionError
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_as_user)
    with pytest.raises(InputError, match="tpmrm0: run as root"):
        find_guest(vm.system)


def test_a_tpm_error_is_one_line(vm, monkeypatch):
    monkeypatch.setattr(azure.layout, "AK_HANDLE", 0x81000004)
    with pytest.raises(KeyvouchError, match=r"^tpm2_quote failed: .*handle.*\Z"):
        collect(find_guest(vm.system), INTENT)


@pytest.mark.parametrize("case", ["snp-milan-v3-user-data", "snp-genoa-v3", "tdx-v4"])
def test_recorded_paravisor_reports_are_recognised(case):
    report = shared(f"evidence/azure/{case}/hcl-report.bin").read_bytes()
    user_data = re.search(rb'"user-data":"(\w+)"', report)[1].decode()
    assert azure._report_type(report) == (TDX if "tdx" in case else SNP)
    assert azure._carries(report, bytes.fromhex(user_data))
    assert not azure._carries(report, b"\xab" * 64)
