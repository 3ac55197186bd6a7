"""Runs a sandbox's broker and mock GPUs while anyone wants them, even if their starter dies."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from keyvouch import locks
from keyvouch.sandbox.folder import Folder
from keyvouch.sandbox.gpus import MockGpus

BROKER = (sys.executable, "-P", "-m", "keyvouch_broker")
_POLL_SECONDS = 0.1


def supervise(folder: Folder) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    gpus = MockGpus(folder)
    with subprocess.Popen([*BROKER, "serve", folder.broker]) as broker:
        os.close(sys.stdout.fileno())  # so that the starter's read ends if the broker does
        try:
            while broker.poll() is None:
                gpus.tend(_POLL_SECONDS)
                with locks.lock(folder.control):
                    if not folder.is_wanted():
                        _stop(broker, gpus)
                        os._exit(0)  # frees `running` and `control` together
        except FileNotFoundError:
            pass  # the folder was deleted
        finally:
            _stop(broker, gpus)


def _stop(broker: subprocess.Popen[bytes], gpus: MockGpus) -> None:
    broker.terminate()
    gpus.stop()
    broker.wait()


if __name__ == "__main__":
    # The starter waits for this parent, and so is left with no child to reap.
    if os.fork() == 0:
        supervise(Folder(Path(sys.argv[1])))
