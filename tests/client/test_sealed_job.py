"""`job.open`: whose files it accepts, how it reads, and when a write takes effect."""

import contextlib
import copy
import errno
import gzip
import io
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyvouch.sealed import inspect, seal, unseal
from keyvouch_attest.errors import Denied, InputError, VerificationError
from keyvouch_attest.identity import Identity
from tests.client.sealing import (
    DATA,
    FIRST,
    LATER,
    MODEL,
    SEGMENT,
    flip,
    job_with,
    make_key,
    noise,
    plant,
    read,
    snapshot,
    write,
)

PLAIN = noise(FIRST + 6 * LATER + 1000)
NEAR_EDGES = st.builds(
    lambda segment, nudge: max(0, FIRST + segment * LATER + nudge),
    st.integers(-1, 7),
    st.integers(-2, 2) | st.integers(-70_000, 70_000),
)
LENGTHS = st.integers(0, 100) | NEAR_EDGES


@pytest.fixture
def job():
    with contextlib.closing(job_with()) as job:
        yield job


@pytest.fixture(params=["nameless", "named"])
def staging(request, monkeypatch):
    """Also stage as on a file system that has no O_TMPFILE."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


@pytest.fixture
def old(job, tmp_path, staging):
    return write(job, tmp_path / "file", b"old")


def assert_untouched(path):
    assert list(path.parent.iterdir()) == [path]
    assert read(job_with(), path) == b"old"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write(job_with(), tmp_path_factory.mktemp("large") / "file", PLAIN)


@given(
    st.lists(
        st.tuples(st.sampled_from(["seek", "read", "readinto", "readline"]), LENGTHS)
        | st.tuples(st.sampled_from(["back", "from end", "rest"]), LENGTHS),
        max_size=12,
    )
)
def test_reading_agrees_with_bytesio(large, steps):
    def step(file, action, number):
        match action:
            case "readinto":
                buffer = bytearray(number)
                return file.readinto(buffer), buffer
            case "back":
                return file.seek(-min(number, file.tell()), os.SEEK_CUR)
            case "from end":
                return file.seek(-min(number, len(PLAIN)), os.SEEK_END)
            case "rest":
                return file.read()
        return getattr(file, action)(number)

    with job_with().open(large) as ours, io.BytesIO(PLAIN) as model:
        for action in steps:
            assert (step(ours, *action), ours.tell()) == (step(model, *action), model.tell())


@given(st.lists(NEAR_EDGES, max_size=6), st.booleans())
def test_writes_may_be_cut_anywhere(large, cuts, flush):
    path, end = large.with_name("cut"), 0
    with job_with().open(path, "wb") as file:
        for cut in sorted(cuts):
            end += file.write(PLAIN[end:cut])
            assert file.tell() == end
            if flush:
                file.flush()
    assert read(job_with(), path) == PLAIN[:end]


def test_threads_can_share_a_writer(job, tmp_path):
    with job.open(tmp_path / "file", "wb") as file, ThreadPoolExecutor(4) as pool:
        list(pool.map(file.write, [bytes([i]) * 300_000 for i in range(40)]))
    data = read(job, tmp_path / "file")
    blocks = sorted(data[i : i + 300_000] for i in range(0, len(data), 300_000))
    assert blocks == [bytes([i]) * 300_000 for i in range(40)]


def test_libraries_round_trip_with_no_plaintext_on_disk(job, tmp_path, staging):
    canary = "canary-é-7f3a"
    array = np.frombuffer(canary.encode() * 100_000, np.uint8)
    with job.open(tmp_path / "npy", "wb") as file:
        np.save(file, array)
        file.flush()
        during = snapshot(tmp_path)
    with job.open(tmp_path / "npz", "wb") as file:
        np.savez(file, array=array)
    with job.open(tmp_path / "pickle", "wb") as file:
        pickle.dump(array, file, protocol=5)
    with job.open(tmp_path / "zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("note", canary)
    with job.open(tmp_path / "gz", "wb") as file, gzip.open(file, "wt", encoding="utf-8") as text:
        text.write(canary)
    with job.open(tmp_path / "json", "w") as file:
        json.dump([canary], file, ensure_ascii=False)

    on_disk = [*during.values(), *snapshot(tmp_path).values()]
    assert not any(canary.encode() in data for data in on_disk)
    for name, load in {
        "npy": np.load,
        "npz": lambda file: np.load(file)["array"],
        "pickle": pickle.load,
    }.items():
        with job.open(tmp_path / name) as file:
            assert np.array_equal(load(file), array)
    with job.open(tmp_path / "zip") as file, zipfile.ZipFile(file) as archive:
        assert archive.read("note").decode() == canary
    assert gzip.decompress(read(job, tmp_path / "gz")).decode() == canary
    with job.open(tmp_path / "json", "r") as file:
        assert json.load(file) == [canary]


@pytest.mark.parametrize("mode", ["rb", "wb"])
def test_no_descriptor_or_name_leads_around_the_cipher(job, old, mode):
    with job.open(old, mode) as file:
        assert not hasattr(file, "name")
        with pytest.raises(io.UnsupportedOperation, match="no descriptor"):
            file.fileno()


def test_a_job_writes_under_the_newest_version_of_all_its_keys(tmp_path):
    newer = make_key("acme/gpt2", version=2)
    path = write(job_with(newer, DATA, MODEL, simulated=True), tmp_path / "ckpt/a/1.pt", b"state")
    info = inspect(path)
    assert (info.keys, info.test_keys) == ((newer.id, DATA.id),) * 2
    assert (info.simulated, info.authenticated) == (True, False)
    assert read(job_with(make_key("acme/gpt2", version=3), newer, DATA), path) == b"state"
    with pytest.raises(Denied, match="needs key clinic/scans@1"):
        unseal(path, tmp_path / "out", keys=[newer])


def test_one_party_cannot_pass_off_its_file_as_a_checkpoint(tmp_path):
    path, both = write(job_with(DATA), tmp_path / "file", b"pickle"), job_with(MODEL, DATA)
    with pytest.raises(VerificationError, match=r"pass keys=\['clinic/scans'\]"):
        both.open(path)
    with pytest.raises(VerificationError, match="not under exactly acme/gpt2:"):
        both.open(path, keys=["acme/gpt2"])
    for names in ([], ["acme/typo"]):
        with pytest.raises(InputError, match="must name some of the job's"):
            both.open(path, keys=names)
    assert read(both, path, keys=["clinic/scans"]) == b"pickle"
    with pytest.raises(InputError, match="writes under all its keys"):
        both.open(path, "wb", keys=["clinic/scans"])


def test_a_job_refuses_a_file_sealed_to_recipients(job, tmp_path):
    plant(tmp_path, {"plain": b"pickle"})
    seal(tmp_path / "plain", tmp_path / "sealed", recipients=[Identity.generate().public])
    with pytest.raises(VerificationError, match="sealed to recipients"):
        job.open(tmp_path / "sealed")


def test_a_pinned_id_refuses_another_file(job, old):
    pinned = inspect(old).id
    assert read(job, old, id=f" {pinned.upper()}\n") == b"old"
    with pytest.raises(InputError, match="64 hex digits"):
        job.open(old, id="")
    with pytest.raises(VerificationError, match=f"not the pinned {pinned}"):
        job.open(write(job, old, b"old"), id=pinned)


@pytest.mark.parametrize("length", [100, 5 * SEGMENT, -1])
@pytest.mark.parametrize("fault", ["altered", "shrunk"])
def test_a_file_that_changes_under_a_reader_fails_it_for_good(job, tmp_path, fault, length):
    path = write(job, tmp_path / "file", PLAIN)
    sound = path.read_bytes()
    with job.open(path) as file:
        assert file.read(10) == PLAIN[:10]
        flip(path, 2 * SEGMENT + 5000) if fault == "altered" else os.truncate(path, 2 * SEGMENT)
        file.seek(2 * SEGMENT)
        with pytest.raises(VerificationError, match="altered or truncated"):
            file.read(length)
        path.write_bytes(sound)
        for again in (lambda: file.seek(0), lambda: file.read(1), file.read, file.readline):
            with pytest.raises(VerificationError, match="altered or truncated"):
                again()


def test_text_saved_on_windows_reads_as_the_clean_file_does(job, tmp_path):
    with job.open(write(job, tmp_path / "text", b"\xef\xbb\xbfa\r\nb\r\n"), "r") as file:
        assert file.read() == "a\nb\n"


def test_bad_paths_and_modes(job, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    plant(tmp_path, {"plain": b"plain text, not sealed", "empty": b""})
    for name, mode, error, cause in [
        ("fifo", "rb", InputError, "not a regular file"),
        ("fifo", "wb", InputError, "not a regular file"),
        ("plain", "rb", InputError, "not a sealed file"),
        ("empty", "rb", InputError, "not a sealed file"),
        ("absent", "rb", FileNotFoundError, "absent"),
        ("plain/below", "wb", NotADirectoryError, "plain/below"),
        (".", "wb", InputError, "is a folder"),
        ("nul\0", "rb", InputError, "not a valid path"),
        ("\ud800", "rb", InputError, "not a valid path"),
        ("keyvouch.manifest", "wb", InputError, "name is kept"),
        ("plain", "ab", InputError, "mode"),
        ("plain", "r+b", InputError, "mode"),
    ]:
        with pytest.raises(error, match=cause):
            job.open(tmp_path / name, mode)


def test_a_write_takes_effect_on_close_and_is_synced_first(job, old, monkeypatch):
    seen, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (seen.append(read(job, old)), fsync(fd)))
    file = job.open(old, "wb")
    file.write(PLAIN)
    file.flush()
    assert read(job, old) == b"old"
    file.close()
    file.close()
    assert seen == [b"old", PLAIN]  # the file before it takes the name, its folder after
    assert list(old.parent.iterdir()) == [old]


@contextlib.contextmanager
def wrapped_inside(job, path):
    with job.open(path, "wb") as file, io.TextIOWrapper(file, "utf-8") as text:
        yield text.buffer


@contextlib.contextmanager
def text_mode(job, path):
    with job.open(path, "w") as text:
        yield text.buffer


BLOCKS = {
    "with": lambda job, path: job.open(path, "wb"),
    "finally": lambda job, path: contextlib.closing(job.open(path, "wb")),
    "wrapped inside": wrapped_inside,
    "text": text_mode,
}


@pytest.mark.parametrize("block", BLOCKS)
def test_an_exception_abandons_a_write(job, old, block):
    def fail(path):
        with BLOCKS[block](job, path) as file:
            file.write(PLAIN)
            raise KeyboardInterrupt

    for path in (old, old.parent / "new/folder/file"):
        with pytest.raises(KeyboardInterrupt):
            fail(path)
    assert_untouched(old)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_checkpoint_can_be_written_while_handling_an_error(job, old, block):
    try:
        raise MemoryError
    except MemoryError:
        with BLOCKS[block](job, old) as file:
            file.write(b"rescued")
    assert read(job, old) == b"rescued"


@pytest.mark.parametrize(("mode", "data"), [("wb", b"new"), ("w", "new")])
def test_a_dropped_writer_is_abandoned_and_says_so(job, old, caplog, mode, data):
    job.open(old, mode).write(data)
    assert "was never closed" in caplog.text
    assert_untouched(old)


def test_a_dropped_wrapper_leaves_the_block_to_commit(job, old):
    with job.open(old, "wb") as file:
        print("new", file=io.TextIOWrapper(file, "utf-8"), flush=True)
        assert read(job, old) == b"old"
    assert read(job, old) == b"new\n"


@pytest.mark.parametrize("room", [100, 3 * SEGMENT, len(PLAIN)])
def test_a_full_disk_commits_nothing_even_if_the_error_is_swallowed(job, old, room):
    def write_carelessly():
        with job.open(old, "wb") as file, contextlib.suppress(OSError):
            file.write(PLAIN)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises((InputError, OSError), match=os.strerror(errno.EFBIG)) as caught:
            write_carelessly()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(old) in str(caught.value)
    assert_untouched(old)


def run_script(script, *arguments):
    prelude = "import os, sys\nfrom tests.client.sealing import *\njob = job_with()\n"
    command = [sys.executable, "-c", prelude + script, *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=60)


FORK = """
if sys.argv[2] == "named":
    del os.O_TMPFILE
data = noise(8 * SEGMENT)
with job.open(sys.argv[1], "wb") as file:
    file.write(data)
    if os.fork() == 0:
        try:
            file.write(b"child")
        except Exception as error:
            print(error)
        assert read(job, write(job, sys.argv[1] + ".child", data)) == data
        sys.exit()  # unwinds through the block, and runs finalisers
    assert os.wait()[1] == 0
    file.write(b"parent")
assert read(job, sys.argv[1]) == data + b"parent"
"""


@pytest.mark.parametrize("kind", ["nameless", "named"])
def test_a_forked_child_cannot_use_or_harm_its_parents_writer(tmp_path, kind):
    result = run_script(FORK, tmp_path / "file", kind)
    assert (result.returncode, result.stderr) == (0, "")
    assert "opened before a fork" in result.stdout


def test_a_killed_writer_leaves_nothing(job, tmp_path):
    path = write(job, tmp_path / "file", b"old")
    script = "f = job.open(sys.argv[1], 'wb'); f.write(noise(3 * SEGMENT)); os.kill(os.getpid(), 9)"
    assert run_script(script, path).returncode == -signal.SIGKILL
    assert_untouched(path)


def test_closing_the_job_ends_its_files_and_its_keys(job, old):
    reader, writer = job.open(old), job.open(old, "wb")
    writer.write(b"new")
    job.close()
    with pytest.raises(ValueError, match="closed file"):
        reader.read()
    for use in (lambda: writer.write(b"more"), writer.close):
        with pytest.raises(InputError, match="not saved: the job was closed"):
            use()
    for use in (job.open, job.load_safetensors, lambda path: job.save_safetensors({}, path)):
        with pytest.raises(InputError, match="its keys are gone"):
            use(old)
    assert_untouched(old)


def test_closing_an_abandoned_text_file_is_an_error(job, old):
    text = job.open(old, "w")
    text.write("new")
    job.close()
    with pytest.raises(InputError, match="not saved: the job was closed"):
        text.close()
    assert text.closed
    assert_untouched(old)


def test_keys_cannot_leave_in_a_pickle_or_a_repr(job):
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="cannot be pickled"):
            duplicate(job)
    shown = repr(job) + repr(vars(job))
    assert MODEL.secret.hex() not in shown
    assert repr(MODEL.secret) not in shown
