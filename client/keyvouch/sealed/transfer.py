"""Sealing or unsealing the content of one whole file, on every core and in constant memory."""

from collections.abc import Callable

from keyvouch.sealed import stream
from keyvouch.sealed.sink import Sink
from keyvouch.sealed.source import Plaintext, Source
from keyvouch.sealed.staging import Output
from keyvouch.sealed.threads import in_batches
from keyvouch_attest.errors import InputError

Progress = Callable[[int, int], None]


class Meter:
    """Counts bytes from any thread, and reports them from the caller's."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress, self._total = progress, total
        self._done = 0
        self._unreported: list[int] = []
        self.add = self._unreported.append
        self.report()

    def report(self) -> None:
        while self._unreported:
            self._done += self._unreported.pop()
        if self._progress:
            self._progress(self._done, self._total)


def encrypt(source: Source, size: int, sink: Sink, meter: Meter) -> None:
    def write(batch: range) -> None:
        with stream.scratch() as buffer:

            def plain(start: int, end: int) -> memoryview:
                if not source.fill(start, buffer[: end - start]):
                    raise _changed(source)
                meter.add(end - start)
                return buffer[: end - start]

            sink.write_segments(batch, plain)

    last = stream.last_segment(size)
    if last:
        in_batches(range(last), write, meter.report)
    start = stream.plain_start(last)
    tail = source.read(start, size - start + 1)  # a byte more, to see that the file ends here
    if start + len(tail) != size or source.changed():
        raise _changed(source)
    sink.finish(last, tail)
    meter.add(len(tail))
    meter.report()


def decrypt(plaintext: Plaintext, output: Output, meter: Meter) -> None:
    def write(batch: range) -> None:
        with stream.scratch() as buffer:
            for index in batch:
                start, end = stream.plain_start(index), stream.plain_start(index + 1)
                plaintext.segments_into(range(index, index + 1), start, buffer)
                output.write(start, buffer[: end - start])
                meter.add(end - start)
        output.start_write_back(stream.plain_start(batch.start), stream.plain_start(batch.stop))

    if plaintext.last:
        in_batches(range(plaintext.last), write, meter.report)
    output.write(stream.plain_start(plaintext.last), plaintext.tail)
    meter.add(len(plaintext.tail))
    meter.report()


def recrypt(plaintext: Plaintext, sink: Sink, meter: Meter) -> None:
    """Both streams break into the same segments, so each passes through one buffer."""

    def write(batch: range) -> None:
        with stream.scratch() as buffer:

            def plain(start: int, end: int) -> memoryview:
                index = stream.segment_at(start)
                plaintext.segments_into(range(index, index + 1), start, buffer)
                meter.add(end - start)
                return buffer[: end - start]

            sink.write_segments(batch, plain)

    if plaintext.last:
        in_batches(range(plaintext.last), write, meter.report)
    sink.finish(plaintext.last, plaintext.tail)
    meter.add(len(plaintext.tail))
    meter.report()


def authenticate(plaintext: Plaintext) -> None:
    def check(batch: range) -> None:
        with stream.scratch() as buffer:
            for index in batch:
                plaintext.segments_into(range(index, index + 1), stream.plain_start(index), buffer)

    if plaintext.last:
        in_batches(range(plaintext.last), check)


def _changed(source: Source) -> InputError:
    return InputError(f"{source.name} changed while it was being sealed")
