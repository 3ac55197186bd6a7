"""Saving: each rank seals one shard, and then the coordinator seals the index."""

import dataclasses
import io
import os
import uuid
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from keyvouch.checkpoint.folder import Extent, Folder
from keyvouch.sealed import SealedFiles
from keyvouch.sealed.tree import StrPath
from keyvouch.tensors.pytorch import pieces
from keyvouch_attest import limits
from keyvouch_attest.errors import InputError

_PIECE_BYTES = 64 * limits.MIB


class SealedWriter(StorageWriter):
    """The `storage_writer` for `save` and `async_save`. All ranks must share the folder `path`.

    A checkpoint that is already there stays readable until the new one is whole.
    """

    def __init__(self, job: SealedFiles, path: StrPath) -> None:
        self._folder = Folder(job, Path(path).absolute())
        self._rank = 0

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._folder = Folder(self._folder.job, Path(checkpoint_id).absolute())

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InputError("use_collectives=False cannot make a checkpoint whole or absent")
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._folder.prepare()
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        if plan.items:
            # Named here and not in the plan: a cached plan would overwrite the last save's shard.
            with self._folder.new_shard(self._rank) as (name, file):
                for item in plan.items:
                    extent = _write_item(name, file, planner.resolve_data(item))
                    results.append(WriteResult(item.index, extent[2], extent))
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        extents = {result.index: result.storage_data for rank in results for result in rank}
        about = StorageMeta(checkpoint_id=os.fspath(self._folder.path), save_id=str(uuid.uuid4()))
        self._folder.commit(dataclasses.replace(metadata, storage_data=extents, storage_meta=about))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its type, shape and values say all that there is to say about it."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return ordinary and tensor.layout == torch.strided and not tensor.is_quantized


def _write_item(name: str, file: BinaryIO, data: torch.Tensor | io.BytesIO) -> Extent:
    start, bare = file.tell(), False
    if isinstance(data, io.BytesIO):
        file.write(data.getbuffer())
    elif bare := is_dense(data):
        for piece in pieces(data, _PIECE_BYTES):
            file.write(piece.data)
    else:
        torch.save(data.detach().cpu(), file)
    return name, start, file.tell() - start, bare
