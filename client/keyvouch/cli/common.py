"""Options and output that the commands share. `--help` imports this, so it stays light."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from keyvouch_attest.terminal import printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ProfileOption = Annotated[
    Path | None, typer.Option("--profile", help="The broker's profile. Default: $KEYVOUCH_PROFILE")
]
IdentityOption = Annotated[
    Path | None, typer.Option("--identity", help="Your identity. Default: $KEYVOUCH_IDENTITY")
]
SimulatorOption = Annotated[
    Path | None,
    typer.Option("--simulator", help="A simulated machine. Default: $KEYVOUCH_SIMULATOR"),
]


def group(summary: str, example: str) -> typer.Typer:
    # Plain help: rich's would double the start-up time and read [brackets] as markup.
    return typer.Typer(
        help=f"{summary}\n\n\b\nExample: {example}",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def say(*lines: object) -> None:
    for line in lines:
        print(printable(line))


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@contextmanager
def progress_bar(label: str, *, unit: str = "bytes") -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes (done, total). It draws on a terminal and is quiet in a pipe."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return

    from rich import progress
    from rich.console import Console

    counter = progress.DownloadColumn() if unit == "bytes" else progress.MofNCompleteColumn()
    columns = (label, progress.BarColumn(), counter, progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
