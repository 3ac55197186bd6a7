"""Sealed checkpoints, through torch.distributed.checkpoint."""

import os
import pickle
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from keyvouch import Denied, InputError, VerificationError, inspect, seal
from keyvouch.checkpoint import SealedReader, SealedWriter, has_checkpoint
from tests.client.sealing import DATA, MODEL, SEGMENT, flip, job_with, plant, read, snapshot, write

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
CANARY = b"canary-of-the-checkpoint"
INDEX = "checkpoint.index"


@pytest.fixture
def job():
    return job_with()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "ckpt"


def state_at(step):
    return {"weights": torch.full((SEGMENT // 2 + 5,), float(step)), "step": step}


def save(job, path, state, **options):
    dcp.save(state, storage_writer=SealedWriter(job, path), **options)


def load(job, path, state, **options):
    dcp.load(state, storage_reader=SealedReader(job, path, **options))
    return state


def step_in(job, path, **options):
    state = load(job, path, state_at(0), **options)
    assert torch.equal(state["weights"], state_at(state["step"])["weights"])
    return state["step"]


def shards(path):
    return sorted(path.glob("*.shard"))


def run_apart(action, path):
    return subprocess.check_output(
        [sys.executable, "-m", "tests.client.checkpoint_ranks", action, path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        timeout=240,
    )


def test_every_kind_of_value_comes_back(job, path):
    grid = torch.arange(24.0).view(4, 6)
    state = {
        "model": {"grid": torch.nn.Parameter(grid), "turned": grid.T, "slice": grid[1:3, ::2]},
        "types": [grid.bfloat16(), grid.bool(), grid.long(), (grid * 1j).conj()],
        "scalar": torch.tensor(3.5),
        "empty": torch.ones(0, 3),
        "sparse": grid.to_sparse(),
        "rate": 0.1,
    }
    save(job, path, state)
    blank = torch.utils._pytree.tree_map_only(torch.Tensor, torch.zeros_like, {**state, "rate": 0})
    torch.testing.assert_close(load(job, path, blank), state, rtol=0, atol=0)


def test_a_tensor_loads_into_another_type(job, path):
    save(job, path, {"x": torch.arange(6, dtype=torch.bfloat16)})
    assert torch.equal(load(job, path, {"x": torch.zeros(6)})["x"], torch.arange(6.0))


def test_neither_values_nor_names_reach_the_disk(job, path):
    values = torch.frombuffer(bytearray(CANARY * 1000), dtype=torch.uint8)
    save(job, path, {CANARY.decode(): values, "note": CANARY.decode()})
    assert CANARY in read(job, shards(path)[0])
    assert not any(CANARY in data for data in snapshot(path).values())


def test_async_save_keeps_the_values_that_it_was_given(job, path):
    state = state_at(1)
    pending = dcp.async_save(state, storage_writer=SealedWriter(job, path))
    state["weights"].zero_()
    pending.result()
    assert step_in(job, path) == 1


def test_one_writer_with_a_cached_plan_never_reuses_a_shard(job, path):
    writer, names = SealedWriter(job, path), set()
    for step in (1, 2, 3):
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(state_at(step), storage_writer=writer, planner=planner)
        names.update(shards(path))
        assert (step_in(job, path), len(shards(path)), len(names)) == (step, 1, step)


def test_checkpoint_id_names_another_folder(job, path, tmp_path):
    dcp.save(state_at(4), storage_writer=SealedWriter(job, path), checkpoint_id=tmp_path / "b")
    assert not has_checkpoint(job, path)
    state = state_at(0)
    dcp.load(state, storage_reader=SealedReader(job, path), checkpoint_id=tmp_path / "b")
    assert state["step"] == 4


def test_shards_without_an_index_are_no_checkpoint(job, path):
    save(job, path, state_at(1))
    assert has_checkpoint(job, path)
    (path / INDEX).unlink()
    assert not has_checkpoint(job, path)
    with pytest.raises(dcp.CheckpointException, match="holds no finished checkpoint"):
        step_in(job, path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda shard, older: shutil.copy(older, shard), "comes from another save"),
        (lambda shard, older: shard.unlink(), "is in the checkpoint, but is missing"),
        (lambda shard, older: os.truncate(shard, SEGMENT), "is altered or truncated"),
    ],
)
def test_a_wrong_shard_is_refused_by_name_before_anything_loads(job, path, tmp_path, spoil, cause):
    save(job, path, state_at(1))
    older = shutil.copy(shards(path)[0], tmp_path)
    save(job, path, state_at(2))
    assert step_in(job, path) == 2
    [shard], state = shards(path), state_at(0)
    spoil(shard, older)
    with pytest.raises(VerificationError, match=f"{shard.name} {cause}"):
        has_checkpoint(job, path)
    with pytest.raises(dcp.CheckpointException, match=f"{shard.name} {cause}"):
        load(job, path, state)
    assert not state["weights"].any()


def test_an_altered_value_is_refused(job, path):
    save(job, path, state_at(1))
    flip(shards(path)[0], SEGMENT * 3 // 2)
    with pytest.raises(dcp.CheckpointException, match="shard is altered"):
        step_in(job, path)


def test_an_index_is_authenticated_before_it_is_unpickled(path, monkeypatch):
    job, unpickled, loads = job_with(MODEL, DATA), [], pickle.loads
    save(job, path, state_at(1))
    index = read(job, path / INDEX)
    monkeypatch.setattr(pickle, "loads", lambda data: unpickled.append(data) or loads(data))
    for spoil, cause in [
        (lambda: flip(path / INDEX, -20), "altered"),
        (lambda: write(job_with(DATA), path / INDEX, index), "not under exactly"),
        (lambda: write(job, path / INDEX, pickle.dumps({})), "another sealed file"),
    ]:
        spoil()
        with pytest.raises(VerificationError, match=cause):
            has_checkpoint(job, path)
    assert not unpickled
    write(job, path / INDEX, index)
    assert has_checkpoint(job, path)
    assert unpickled


class MakesAFolder:
    def __init__(self, path):
        self.path = os.fspath(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["index", "value"])
def test_one_partys_checkpoint_runs_no_code_in_a_shared_job(place, path, tmp_path):
    author, job, keys = job_with(MODEL), job_with(MODEL, DATA), [MODEL.id.name]
    save(author, path, {**state_at(1), "more": {"half": torch.ones(2).bfloat16(), "rates": [0.1]}})
    assert step_in(job, path, keys=keys) == 1

    code = MakesAFolder(tmp_path / "ran")
    if place == "index":
        write(author, path / INDEX, b"keyvouch checkpoint\n\0\1" + pickle.dumps(code))
    else:
        save(author, path, {**state_at(1), "step": code})
    with pytest.raises(dcp.CheckpointException, match="only tensors and plain values"):
        load(job, path, state_at(0), keys=keys)
    assert not (tmp_path / "ran").exists()


def test_a_jobs_own_checkpoint_holds_any_object(job, path):
    save(job, path, {"place": Path("somewhere")})
    assert load(job, path, {"place": None}) == {"place": Path("somewhere")}


def test_ranks_that_see_different_saves_are_refused(job, path):
    plans = []
    for step in (1, 2):
        save(job, path, state_at(step))
        reader = SealedReader(job, path)
        reader.set_up_storage_reader(reader.read_metadata(), True)
        plans.append(reader.prepare_local_plan(dcp.LoadPlan([])))
    assert reader.prepare_global_plan([plans[1], plans[1]])
    with pytest.raises(VerificationError, match="rank 1 found another save"):
        reader.prepare_global_plan([plans[1], plans[0]])


def test_a_pinned_id_refuses_another_save(job, path):
    save(job, path, state_at(1))
    pinned = inspect(path / INDEX).id
    assert step_in(job, path, id=pinned) == 1
    save(job, path, state_at(2))
    with pytest.raises(dcp.CheckpointException, match="not the pinned"):
        step_in(job, path, id=pinned)


def test_a_newer_format_is_refused_and_left_alone(job, path):
    save(job, path, state_at(1))
    write(job, path / INDEX, read(job, path / INDEX).replace(b"\n\0\1", b"\n\0\2", 1))
    before = snapshot(path)
    with pytest.raises(InputError, match="format version 2"):
        has_checkpoint(job, path)
    with pytest.raises(dcp.CheckpointException, match="format version 2"):
        save(job, path, state_at(2))
    assert snapshot(path) == before


def test_another_jobs_checkpoint_is_not_taken_for_none(job, path):
    save(job_with(DATA), path, state_at(1))
    with pytest.raises(Denied, match="clinic/scans"):
        has_checkpoint(job, path)


def test_a_full_disk_names_the_file_and_keeps_the_last_checkpoint(job, path):
    save(job, path, state_at(1))
    before, limits = snapshot(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SEGMENT, limits[1]))
    try:
        with pytest.raises(dcp.CheckpointException, match=r"File too large: .*ckpt/rank0-"):
            save(job, path, state_at(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(path) == before


def test_leftovers_go_and_other_files_stay(job, path):
    save(job, path, state_at(1))
    leftovers = {f"rank7-{'0' * 32}.shard": b"", f".keyvouch-{'0' * 16}.partial": b""}
    plant(path, {**leftovers, "notes.txt": b"mine"})
    save(job, path, state_at(2))
    assert set(snapshot(path)) == {INDEX, ".checkpoint.lock", "notes.txt", shards(path)[0].name}


def test_of_two_saves_at_once_one_fails_and_the_other_stands(job, path):
    class Overtaken(SealedWriter):
        def finish(self, metadata, results):
            save(job, path, state_at(2))
            super().finish(metadata, results)

    with pytest.raises(dcp.CheckpointException, match="only one save may use it at a time"):
        dcp.save(state_at(1), storage_writer=Overtaken(job, path))
    assert step_in(job, path) == 2


def test_a_sealed_directory_is_not_written_into(job, tmp_path):
    seal(plant(tmp_path / "plain", {"a": b"a"}), tmp_path / "sealed", keys=[MODEL])
    before = snapshot(tmp_path)
    with pytest.raises(dcp.CheckpointException, match="inside the sealed directory"):
        save(job, tmp_path / "sealed/ckpt", state_at(1))
    assert snapshot(tmp_path) == before


def test_saving_without_collectives_is_refused(job, path):
    with pytest.raises(InputError, match="use_collectives=False"):
        save(job, path, state_at(1), use_collectives=False)


def test_torch_load_says_that_it_cannot_map_a_sealed_file(job, tmp_path):
    with job.open(tmp_path / "x.pt", "wb") as file:
        torch.save({"x": 1}, file)
    with job.open(tmp_path / "x.pt") as file, pytest.raises(ValueError, match=r"file path.*mmap"):
        torch.load(file, mmap=True)


@pytest.mark.slow
def test_two_ranks_save_and_three_or_one_load(job, tmp_path):
    path = tmp_path / "ckpt"
    run_apart("save_on_two_and_load_on_three", path)
    assert [shard.name[:5] for shard in shards(path)] == ["rank0", "rank1"]
    state = load(job, path, {"columns": torch.zeros(1001, 601)})
    assert torch.equal(state["columns"].flatten(), -(torch.arange(1001 * 601.0) + 2))


@pytest.mark.slow
def test_a_writer_killed_at_any_step_leaves_one_whole_checkpoint(tmp_path):
    output = run_apart("die_at_each_step", tmp_path / "ckpt")
    steps = [int(line) for line in output.split()]
    assert steps == sorted(steps)
    assert steps.count(1) > 8
    assert steps.count(2) > 1
    assert len(os.listdir(tmp_path / "ckpt")) == 3  # noqa: PTH208
