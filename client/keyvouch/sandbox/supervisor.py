"""Runs a sandbox's broker and mock GPUs while anyone wants them, even if their starter dies."""

import os
import signal
import sys
from pathlib import Path

from keyvouch import locks
from keyvouch.sandbox.broker import Broker
from keyvouch.sandbox.folder import Folder
from keyvouch.sandbox.gpus import MockGpus

_POLL_SECONDS = 0.1


def supervise(folder: Folder) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    folder.outage.unlink(missing_ok=True)
    broker, gpus = Broker(folder), MockGpus(folder)
    try:
        if not broker.start():
            return
        print("serving", flush=True)
        while broker.tend():
            gpus.tend(_POLL_SECONDS)
            with locks.lock(folder.control):
                if not folder.is_wanted():
                    _stop(broker, gpus)
                    os._exit(0)  # frees `running` and `control` together
    except FileNotFoundError:
        pass  # the folder was deleted
    finally:
        _stop(broker, gpus)


def _stop(broker: Broker, gpus: MockGpus) -> None:
    gpus.stop()
    broker.stop()


if __name__ == "__main__":
    # The starter waits for this parent, and so is left with no child to reap.
    if os.fork() == 0:
        supervise(Folder(Path(sys.argv[1])))
