"""Sealed checkpoints and datasets against the same work with no encryption."""

import os
import random
import tempfile
import warnings
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

from bench.measure import Row, medians
from keyvouch.checkpoint import SealedReader, SealedWriter
from keyvouch.filesystem import SealedFileSystem
from keyvouch.huggingface import load_dataset
from keyvouch.sealed import SealedFiles, seal
from keyvouch_attest.keys import Key, KeyId

KEY = Key(KeyId("0" * 64, "bench/data", 1), test=True, secret=bytes(32))
ROUNDS = 5
RANKS = 2


def run():
    rows = []
    for part in (checkpoints, scans, epochs):
        with tempfile.TemporaryDirectory() as home:
            rows += part(SealedFiles([KEY], simulated=True), Path(home))
    return rows


def compared(work, target, sealed, plain, rounds=ROUNDS):
    sealed(), plain()  # warm the page cache and the imports
    took = medians(rounds, sealed=sealed, plain=plain)
    ours, theirs = (f"{took[name] * 1000:,.0f} ms" for name in ("sealed", "plain"))
    return Row(work, ours, f"plain {theirs}", f"{took['sealed'] / took['plain']:.2f}x", target)


def checkpoints(_, home):
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(checkpoint_rank, (home, results), RANKS)
    return results.get()


def checkpoint_rank(rank, home, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", f"file://{home}/store", rank=rank, world_size=RANKS)
    rows = []
    for work, count, values in (("1 GiB", 32, 4 << 20), ("2,000 tensors of 16 KiB", 1000, 4096)):
        state = {f"{rank}.{index}": torch.rand(values) for index in range(count)}
        rows += save_and_load(f"{work}, {RANKS} ranks", state, home / str(count))
    if not rank:
        results.put(rows)
    dist.destroy_process_group()


def save_and_load(work, state, home):
    """Both sync their files, and each save replaces the one before."""
    job, sealed, plain = SealedFiles([KEY], simulated=True), home / "sealed", home / "plain"
    return [
        compared(
            f"Checkpoint save, {work}",
            "at most 1.15x",
            lambda: dcp.save(state, storage_writer=SealedWriter(job, sealed)),
            lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(plain, sync_files=True)),
        ),
        compared(
            f"Checkpoint load, {work}",
            "at most 1.15x",
            lambda: dcp.load(state, storage_reader=SealedReader(job, sealed)),
            lambda: dcp.load(state, storage_reader=dcp.FileSystemReader(plain)),
        ),
    ]


def corpus(rows):
    """Text that compresses as prose does, beside an id and a score."""
    numbers = np.random.default_rng(0)
    words = np.array([numbers.bytes(3).hex().encode() + b" " for _ in range(30_000)])
    text = words[numbers.zipf(1.2, (rows, 64)) % len(words)].view("S448").ravel()
    columns = {"id": np.arange(rows), "text": pa.array(text).cast(pa.string())}
    return pa.table({**columns, "score": numbers.random(rows)})


def parquet_folders(table, home, files, **options):
    plain, rows = home / "plain", len(table) // files
    plain.mkdir(parents=True)
    for index in range(files):
        pq.write_table(table.slice(index * rows, rows), plain / f"{index}.parquet", **options)
    seal(plain, home / "sealed", keys=[KEY])
    return str(home / "sealed"), str(plain)


def scans(job, home):
    fs, text = SealedFileSystem(job), corpus(600_000)
    noise = pa.table({name: np.random.default_rng(0).random(8_000_000) for name in "abcd"})

    def scan(work, table, files, columns=None, **options):
        sealed, plain = parquet_folders(table, home / work, files, **options)
        return compared(
            f"Parquet scan, {work}",
            "at most 1.25x",
            lambda: pq.read_table(sealed, columns=columns, filesystem=fs),
            lambda: pq.read_table(plain, columns=columns),
            rounds=9,
        )

    return [
        scan("270 MB of text, Snappy", text, 4, row_group_size=50_000),
        scan("270 MB of text, Zstandard", text, 4, row_group_size=50_000, compression="zstd"),
        scan("256 MB of incompressible floats", noise, 4),
        scan("one narrow column", text, 4, ["score"], row_group_size=50_000),
        scan("500 small files", text.slice(0, 100_000), 500),
    ]


def epochs(job, home):
    datasets.disable_progress_bars()
    sealed, plain = parquet_folders(corpus(16_000), home, 8, row_group_size=500)
    files, cache = sorted(map(str, Path(plain).iterdir())), str(home / "cache")

    def epoch(dataset, **options):
        loader = DataLoader(dataset, 64, num_workers=2, multiprocessing_context="fork", **options)
        assert sum(len(batch["id"]) for batch in loader) == 16_000

    def stream(dataset):
        epoch(dataset.shuffle(seed=0, buffer_size=2000))

    datasets.config.HF_DATASETS_CACHE = cache
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # five idle seconds would hide any gap
    return [
        compared(
            "Shuffled DataLoader epoch, streamed",
            "at most 1.25x",
            lambda: stream(load_dataset(job, sealed, streaming=True)),
            lambda: stream(datasets.IterableDataset.from_parquet(files)),
        ),
        compared(
            "Shuffled DataLoader epoch, loaded first",
            "at most 1.25x",
            lambda: epoch(load_dataset(job, sealed), shuffle=True),
            lambda: epoch(datasets.Dataset.from_parquet(files), shuffle=True),
        ),
        scattered_records(job, home),
    ]


def scattered_records(job, home):
    """The worst case: each small read decrypts a whole segment."""
    size, count = 4096, 16_384
    (home / "records").write_bytes(os.urandom(size * count))
    seal(home / "records", home / "records.sealed", keys=[KEY])
    order = random.Random(0).sample(range(count), 2000)

    def visit(opened):
        with opened as file:
            for index in order:
                file.seek(index * size)
                file.read(size)

    return compared(
        "2,000 scattered reads of 4 KiB",
        "none",
        lambda: visit(job.open(home / "records.sealed")),
        lambda: visit((home / "records").open("rb")),
    )
