import os

import pytest

from keyvouch_attest.errors import InputError
from keyvouch_attest.evidence import Evidence, Part
from keyvouch_attest.evidence_dir import read_evidence, read_part, write_evidence, write_part

CPU = Part("snp", b"cpu", {"vcek.der": b"leaf", "chain.pem": b"chain"})
GPUS = tuple(Part("nvidia", bytes([n]), {"chain.pem": b"c", "ocsp/a.der": b"a"}) for n in range(12))


def test_a_machine_comes_back_in_order(tmp_path):
    write_evidence(tmp_path, Evidence(CPU, GPUS))
    (tmp_path / "cpu" / "case.json").write_text("not read")
    (tmp_path / "device-0" / "ocsp" / "._a.der").write_text("left by macOS")
    assert read_evidence([tmp_path]) == Evidence(CPU, GPUS)
    assert read_evidence([tmp_path / "device-3", tmp_path / "cpu"]) == Evidence(CPU, GPUS[3:4])
    with pytest.raises(InputError, match="no CPU report"):
        read_evidence([tmp_path / "device-3"])
    with pytest.raises(InputError, match="2 CPU reports"):
        read_evidence([tmp_path, tmp_path / "cpu"])


@pytest.mark.parametrize(
    "name", ["../x", "/x", "ocsp/../../x.der", "ocsp/..\\x.der", "ocsp/\0.der", "report.bin", ""]
)
def test_an_attachment_stays_in_its_folder(tmp_path, name):
    with pytest.raises(InputError, match="not an attachment"):
        write_part(tmp_path / "part", Part("nvidia", b"", {"chain.pem": b"", name: b""}))
    assert list(tmp_path.iterdir()) == []


def test_existing_evidence_is_left_as_it_was(tmp_path):
    write_part(tmp_path / "part", CPU)
    with pytest.raises(InputError, match="already exists"):
        write_part(tmp_path / "part", GPUS[0])
    assert read_part(tmp_path / "part") == CPU


def test_unreadable_folders(tmp_path):
    def check(path, cause):
        with pytest.raises(InputError, match=cause):
            read_part(path)

    check(tmp_path / "absent", "does not exist")
    check(tmp_path, "no report.bin")
    (tmp_path / "report.bin").touch()
    check(tmp_path / "report.bin", "not a folder")
    check(tmp_path, "cannot tell the kind")
    (tmp_path / "chain.pem").write_bytes(bytes(1 << 20))
    check(tmp_path, "over the limit")
    (tmp_path / "chain.pem").unlink()
    os.mkfifo(tmp_path / "chain.pem")
    check(tmp_path, "not a regular file")
