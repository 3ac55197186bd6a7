"""Timing that every benchmark shares: ours and a reference take turns in one run."""

import statistics
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    reference: str
    ratio: str
    target: str


def medians(rounds, **contenders):
    """Median seconds of each callable. They alternate, so that drift touches all alike."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
