"""What the checkpoint tests run in processes of their own."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch._dynamo  # which each rank would otherwise import for itself
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing import start_processes

from keyvouch.checkpoint import SealedReader, SealedWriter
from tests.client.sealing import job_with


def whole(step):
    values = torch.arange(1001 * 601, dtype=torch.float32).view(1001, 601) + step
    return {"rows": values, "columns": -values, "few": values[:1].clone()}


def spread(tensors, dimensions):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        name: distribute_tensor(tensor, mesh, [Shard(dimension)], src_data_rank=None)
        for (name, tensor), dimension in zip(tensors.items(), dimensions, strict=True)
    }


def save(job, path):
    state = spread(whole(1), (0, 1, 0))
    dcp.save({**state, "step": 1}, storage_writer=SealedWriter(job, path))
    state = spread(whole(2), (0, 1, 0))
    dcp.async_save({**state, "step": 2}, storage_writer=SealedWriter(job, path)).result()


def load(job, path):
    state = {**spread(whole(0), (0, 0, 1)), "step": 0}
    dcp.load(state, storage_reader=SealedReader(job, path))
    assert state.pop("step") == 2
    for name, tensor in whole(2).items():
        assert torch.equal(state[name].full_tensor(), tensor), name


def die_at_each_step(job, path):
    """Save over a checkpoint, and be killed one system call later each time. Print what is left."""
    for calls in range(100):
        dcp.save(whole(1), storage_writer=SealedWriter(job, path), no_dist=True)
        if not (child := os.fork()):
            _die_after(calls)
            dcp.save(whole(2), storage_writer=SealedWriter(job, path), no_dist=True)
            os._exit(0)
        _, status = os.waitpid(child, 0)
        state = whole(0)
        dcp.load(state, storage_reader=SealedReader(job, path), no_dist=True)
        step = int(state["rows"][0, 0])
        assert all(torch.equal(state[name], tensor) for name, tensor in whole(step).items())
        print(step)
        if not os.WIFSIGNALED(status):
            return


def _die_after(calls):
    left = iter(range(calls))

    def counted(call):
        def wrapper(*args, **options):
            if next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **options)

        return wrapper

    for name in ("pwrite", "fsync", "link", "replace", "unlink"):
        setattr(os, name, counted(getattr(os, name)))


def _rank(rank, world, action, path):
    store = f"file://{path.parent}/{action.__name__}.store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world)
    action(job_with(), path)
    dist.barrier()
    dist.destroy_process_group()


def save_on_two_and_load_on_three(job, path):
    # Forked, so that PyTorch is imported once and not five times.
    for world, action in ((2, save), (3, load)):
        start_processes(_rank, (world, action, path), world, start_method="fork")


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](job_with(), Path(sys.argv[2]))
