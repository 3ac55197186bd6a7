"""What both commands share: how they end, and how other people's text reaches a terminal."""

import os
import signal
import sys
from collections.abc import Callable

from keyvouch_attest.errors import InputError, KeyvouchError, ReasonedError


def printable(text: object) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def run_command(command: Callable[[], object]) -> None:
    """Run a command, turning its errors into a cause on standard error and an exit code."""
    # Unwind on SIGTERM as on Ctrl-C, so that partial output is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        command()
    except KeyvouchError as error:
        if isinstance(error, ReasonedError) and len(error.reasons) > 1:
            lines = [f"{error.headline}:", *(f"  {reason}" for reason in error.reasons)]
        else:
            lines = [str(error) if isinstance(error, ReasonedError) else f"error: {error}"]
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        place = (
            f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        )
        print(printable(f"error: {place}{error.strerror or error}"), file=sys.stderr)
        sys.exit(InputError.exit_code)
