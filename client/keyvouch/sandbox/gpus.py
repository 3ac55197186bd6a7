"""The supervisor's care of the mock GPUs. Until a job asks for one, there is only a socket."""

import select
import socket
import subprocess
import sys
from contextlib import suppress

from keyvouch.gpu import bus
from keyvouch.gpu.errors import NoMockGpu
from keyvouch.sandbox.folder import Folder


class MockGpus:
    def __init__(self, folder: Folder) -> None:
        self._directory = folder.directory
        self._rack: subprocess.Popen[bytes] | None = None
        self._listeners: list[socket.socket] = []
        try:
            self._listeners.append(bus.listen(folder.directory))
        except (NoMockGpu, OSError) as error:  # the rest of the sandbox still works
            print(f"this sandbox has no mock GPUs: {error}", file=sys.stderr)

    def tend(self, seconds: float) -> None:
        """Wait this long, or until a job needs the rack started."""
        if self._rack and self._rack.poll() is not None:
            failed = self._rack.returncode > 0
            self._stop_rack()
            if failed and select.select(self._listeners, [], [], 0)[0]:
                self._listeners[0].accept()[0].close()  # or it would be started again for ever
        for listener in select.select([] if self._rack else self._listeners, [], [], seconds)[0]:
            arguments = [str(self._directory), str(listener.fileno())]
            self._rack = subprocess.Popen(
                [sys.executable, "-P", "-m", "keyvouch.mock_gpu", *arguments],
                stdin=subprocess.PIPE,  # its lifeline, which ends however this process does
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )

    def stop(self) -> None:
        for listener in self._listeners:
            listener.close()
            with suppress(OSError):
                (self._directory / bus.SOCKET).unlink()
        self._stop_rack()

    def _stop_rack(self) -> None:
        if self._rack:
            self._rack.communicate()
        self._rack = None
