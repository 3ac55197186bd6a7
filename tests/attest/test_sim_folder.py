"""A simulated machine on disk."""

import pickle
import shutil
import subprocess
import sys
import tomllib
from datetime import UTC, datetime, timedelta

import pytest
import tomli_w

from keyvouch_attest.errors import InputError
from keyvouch_attest.evidence import Evidence, Trust
from keyvouch_attest.machine import verify_machine
from keyvouch_attest.sim import Fault, SimulatedMachine

COLLECT = """
import pickle, sys
from datetime import datetime
from keyvouch_attest.sim import Fault
assert "cryptography" not in sys.modules
from keyvouch_attest.sim import SimulatedMachine
machine = SimulatedMachine.load(sys.argv[1]).at(datetime.fromisoformat(sys.argv[2]))
tdx = machine.changed(faults=["revoked-pck"], tee="tdx")
parts = machine.report_cpu(bytes(64)), tdx.report_cpu(bytes(64)), *machine.report_devices(bytes(32))
assert not {"lxml", "signxml", "pydantic"} & sys.modules.keys()
pickle.dump([part.attachments for part in parts], sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return SimulatedMachine.create(tmp_path_factory.mktemp("sim") / "new" / "machine", gpus=2)


@pytest.fixture
def folder(machine, tmp_path):
    return shutil.copytree(machine.directory, tmp_path / "copy")


def collect(machine):
    return Evidence(machine.report_cpu(bytes(64)), machine.report_devices(bytes(32)))


def claims(machine):
    result = verify_machine(collect(machine), Trust(datetime.now(UTC), machine.roots))
    assert result.unchecked == ()
    return [part.claims() for part in result.parts]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit(path, **changes):
    values = tomllib.loads(path.read_text()) | changes
    path.write_text(tomli_w.dumps({k: v for k, v in values.items() if v is not None}))


def test_keys_are_private(machine):
    assert machine.directory.stat().st_mode & 0o777 == 0o700
    assert (machine.directory / "keys.toml").stat().st_mode & 0o777 == 0o600


def test_what_is_saved_is_loaded(machine, tmp_path):
    other = machine.sibling(product="Turin", gpu="blackwell", launch_tcb={"fmc": 0}, gpus=1)
    other = other.spoiled(Fault.DEBUG, Fault.GPU_DEVTOOLS)
    assert other.save(tmp_path).directory == tmp_path
    loaded = SimulatedMachine.load(str(tmp_path))
    assert claims(loaded) == claims(other) != claims(machine)
    assert (loaded.roots, loaded.faults) == (machine.roots, other.faults)
    assert loaded.gpu_state().devtools


def test_a_machine_can_be_spoiled_and_mended_in_place(machine, folder):
    before = contents(folder)
    SimulatedMachine.load(folder).spoiled(Fault.OLD_FIRMWARE).save(folder)
    assert claims(SimulatedMachine.load(folder))[0]["reported_tcb"]["snp"] == 14
    SimulatedMachine.load(folder).changed(faults=[]).save(folder)
    assert contents(folder) == before


def test_processes_bring_the_same_bytes_years_later_from_a_read_only_folder(machine, folder):
    machine.spoiled(Fault.REVOKED_ASK, Fault.HELD_GPU).save(folder)
    for path in (*folder.iterdir(), folder):
        path.chmod(0o500)
    before = contents(folder)
    day = (datetime.now(UTC) + timedelta(days=4 * 365)).replace(hour=1)
    commands = (
        [sys.executable, "-c", COLLECT, folder, day.replace(hour=hour).isoformat()]
        for hour in (1, 11)
    )
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    first, second = (pickle.loads(process.communicate()[0]) for process in processes)
    assert first == second
    assert len(first) == 4
    assert contents(folder) == before


def test_other_files_and_other_roots_are_never_overwritten(machine, folder, tmp_path):
    edit(folder / "keys.toml", seed="00" * 32)
    before = contents(folder)
    with pytest.raises(InputError, match="other roots"):
        machine.save(folder)
    for write in (SimulatedMachine.create, machine.save):
        for place in (tmp_path, folder / "machine.toml"):
            with pytest.raises(InputError, match="not an empty folder"):
                write(place)
    with pytest.raises(InputError, match="not an empty folder"):
        SimulatedMachine.create(folder)
    assert contents(folder) == before


def test_a_newer_version_is_refused_and_left(machine, folder):
    edit(folder / "machine.toml", version=2)
    before = contents(folder)
    for use in (SimulatedMachine.load, machine.save):
        with pytest.raises(InputError, match="version 2; this Keyvouch reads 1"):
            use(folder)
    assert contents(folder) == before


def test_bad_arguments_make_no_folder(tmp_path):
    with pytest.raises(InputError, match="gpus must be a whole number from 0 to 8, not 9"):
        SimulatedMachine.create(tmp_path / "new", gpus=9)
    assert not (tmp_path / "new").exists()


def test_settings_as_people_type_them(machine, folder):
    path = folder / "machine.toml"
    measurement = claims(machine)[0]["measurement"]
    edit(path, product="GENOA", gpu=" Hopper", measurement=measurement.upper(), faults=["Debug"])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert claims(SimulatedMachine.load(folder)) == claims(machine.spoiled(Fault.DEBUG))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": None}, "version = 1"),
        ({"serial": None}, "serial is missing"),
        ({"gpuz": 1}, "unknown setting 'gpuz'; did you mean gpu"),
        ({"gpus": True}, "gpus must be a whole number"),
        ({"gpus": "8"}, "gpus must be a whole number"),
        ({"product": "Rome"}, "one of Milan, Genoa, Turin, not 'Rome'"),
        ({"tee": "sgx"}, "one of snp, tdx, azure-snp, azure-tdx, not 'sgx'"),
        ({"quote_version": 3}, "from 4 to 5, not 3"),
        ({"gpu_mode": "ppcie"}, "gpu_mode ppcie needs gpus = 8, not 2"),
        ({"gpu_mode": "mpt"}, "gpu_mode mpt needs gpu = blackwell, not hopper"),
        ({"faults": ["wrong-pcr"]}, "wrong-pcr needs an Azure VM"),
        ({"report_version": 6}, "from 2 to 5, not 6"),
        ({"certificate_table": "no"}, "true or false"),
        ({"measurement": "abcd"}, "measurement must be 48 bytes in hex"),
        ({"driver_version": '1.2"/><x'}, "driver_version must be like"),
        ({"faults": "debug"}, "faults must be a list"),
        ({"faults": ["debog"]}, "unknown fault 'debog'; did you mean debug"),
        ({"faults": ["held-gpu"], "gpus": 0}, "needs a machine with a GPU"),
        ({"launch_tcb": 3}, "launch_tcb must be a table"),
        ({"launch_tcb": {"fmc": 1}}, "one of bootloader, tee, snp, microcode, not 'fmc'"),
        ({"launch_tcb": {"snp": 256}}, "launch_tcb.snp must be a whole number from 0 to 255"),
    ],
)
def test_bad_settings_name_the_file_and_the_cause(folder, changes, cause):
    assert SimulatedMachine.load(folder).gpus == 2
    edit(folder / "machine.toml", **changes)
    with pytest.raises(InputError, match=f"machine.toml.*{cause}"):
        SimulatedMachine.load(folder)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("machine.toml", lambda path: path.unlink(), "cannot read simulator settings"),
        ("machine.toml", lambda path: path.write_bytes(b"\xff\xfe"), "not TOML in UTF-8"),
        ("machine.toml", lambda path: path.write_text("a = " + "[" * 9999), "not TOML"),
        ("machine.toml", lambda path: path.write_bytes(b" " * (2 << 20)), "over the limit"),
        ("keys.toml", lambda path: path.chmod(0o644), "open to other users"),
        ("keys.toml", lambda path: edit(path, ark="nonsense"), "damaged"),
        ("keys.toml", lambda path: edit(path, ask=7), "damaged"),
        ("keys.toml", lambda path: edit(path, seed="00"), "damaged"),
        ("signatures.bin", lambda path: path.write_bytes(b"short"), "cut short"),
    ],
)
def test_damaged_files_are_named(folder, name, damage, cause):
    assert SimulatedMachine.load(folder).gpus == 2
    damage(folder / name)
    with pytest.raises(InputError, match=cause) as raised:
        SimulatedMachine.load(folder)
    assert name in str(raised.value)
