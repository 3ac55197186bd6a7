"""Runs a sandbox's broker for as long as anyone wants it, even if whoever started it is killed."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from keyvouch import locks
from keyvouch.sandbox.folder import Folder

BROKER = (sys.executable, "-m", "keyvouch_broker")
_POLL_SECONDS = 0.1


def supervise(folder: Folder) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with subprocess.Popen([*BROKER, "serve", folder.broker]) as broker:
        os.close(sys.stdout.fileno())  # so that the starter's read ends if the broker does
        try:
            while _still_running(broker):
                with locks.lock(folder.control):
                    if not folder.is_wanted():
                        _stop(broker)
                        os._exit(0)  # frees `running` and `control` together
        except FileNotFoundError:
            pass  # the folder was deleted
        finally:
            _stop(broker)


def _still_running(broker: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        broker.wait(_POLL_SECONDS)
    return broker.returncode is None


def _stop(broker: subprocess.Popen[bytes]) -> None:
    broker.terminate()
    broker.wait()


if __name__ == "__main__":
    # The starter waits for this parent, and so is left with no child to reap.
    if os.fork() == 0:
        supervise(Folder(Path(sys.argv[1])))
