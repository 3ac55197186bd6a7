"""The private socket on which descendants get the keys, and every later term."""

import select
import socket
import threading
from contextlib import suppress
from pathlib import Path

from keyvouch.lease.holder import spawn
from keyvouch.lease.term import Term, refusal
from keyvouch.run import peers

_HANG_UP_SECONDS = 1.0


class Server:
    """Each peer has a thread, so that a stopped one holds up no other. Peers send nothing."""

    def __init__(self, address: Path, ancestor: int, term: Term) -> None:
        self._ancestor = ancestor
        self._line = term.to_bytes()
        self._changed = threading.Condition()
        self._listener = socket.socket(socket.AF_UNIX)
        with peers.short_name(address) as name:
            self._listener.bind(name)
        address.chmod(0o600)
        self._listener.listen(socket.SOMAXCONN)
        spawn(self._accept)

    def publish(self, term: Term) -> None:
        with self._changed:
            if self._line:
                self._line = term.to_bytes()
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._line = b""
            self._changed.notify_all()
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener:
            while self._line:
                try:
                    spawn(self._serve, self._listener.accept()[0])
                except (OSError, RuntimeError):  # closed, or out of descriptors or threads
                    with self._changed:
                        self._changed.wait_for(lambda: not self._line, _HANG_UP_SECONDS)

    def _serve(self, link: socket.socket) -> None:
        with link, suppress(OSError):
            if why := peers.objection(link, self._ancestor):
                link.sendall(refusal(why))
                return
            hung_up, sent = select.poll(), b""
            hung_up.register(link, select.POLLIN)
            while (line := self._line) and not hung_up.poll(0):
                if line is not sent:
                    link.sendall(sent := line)
                with self._changed:
                    if self._line is sent:
                        self._changed.wait(_HANG_UP_SECONDS)
