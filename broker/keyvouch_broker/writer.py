"""Group commit: one thread appends whatever queued up while the last transaction was syncing."""

import contextlib
import logging
import queue
import threading
from concurrent.futures import Future

from keyvouch_attest.errors import Denied, KeyvouchError, Reason, RetryLater
from keyvouch_broker.ledger import Ledger, Write
from keyvouch_proto.v1.log_pb2 import Entry, Receipt

_BATCH_LIMIT = 256
_IDLE_SECONDS = 1.0  # collateral learnt from a refused request is saved within this

_log = logging.getLogger(__name__)

_Queued = tuple[Write, Future[Receipt]]


class Writer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._queue: queue.SimpleQueue[_Queued | None] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="log writer")
        self._thread.start()

    def submit(self, write: Write) -> Future[Receipt]:
        """The future resolves once the entry is on disk."""
        future: Future[Receipt] = Future()
        self._queue.put((write, future))
        return future

    def flush(self) -> None:
        """Return once the collateral learnt so far is on disk. Nothing is logged."""

        def withdraw() -> None:
            raise Denied([])

        with contextlib.suppress(Denied):
            self.submit(Write(Entry(), recheck=withdraw)).result()

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping:
            batch = self._gather()
            results: list[Receipt | KeyvouchError]
            try:
                results = self._ledger.append([write for write, _ in batch])
            except Exception as error:
                _log.error("cannot write the log: %s", error)
                reason = Reason("broker.log", "the broker cannot write its log")
                results = [RetryLater([reason]) for _ in batch]
            for (_, future), result in zip(batch, results, strict=True):
                if isinstance(result, Receipt):
                    future.set_result(result)
                else:
                    future.set_exception(result)

    def _gather(self) -> list[_Queued]:
        batch: list[_Queued] = []
        # A change of state ends the batch, so that each later recheck sees it.
        while len(batch) < _BATCH_LIMIT and not (batch and batch[-1][0].administrative):
            try:
                queued = self._queue.get(block=not batch, timeout=_IDLE_SECONDS)
            except queue.Empty:
                break
            if queued is None:
                self._stopping = True
                break
            if queued[1].set_running_or_notify_cancel():
                batch.append(queued)
        return batch
