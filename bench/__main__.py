"""Run every `bench_*.py`, or those named, and print one table: python -m bench [sealed ...]"""

import importlib
import sys
from dataclasses import astuple
from pathlib import Path

from keyvouch.cli.common import print_table

found = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
rows = [
    astuple(row)
    for name in sys.argv[1:] or found
    for row in importlib.import_module(f"bench.bench_{name}").run()
]
print_table(("Work", "Keyvouch", "Peer or floor", "Ratio", "Target"), rows)
