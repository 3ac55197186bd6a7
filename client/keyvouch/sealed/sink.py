"""Encrypting segments into an output file."""

from collections.abc import Callable

from keyvouch.sealed import stream
from keyvouch.sealed.header import FileKey
from keyvouch.sealed.staging import Output


class Sink:
    """One new stream. The caller writes each segment exactly once: twice would reuse a nonce."""

    def __init__(self, output: Output, header: bytes, key: FileKey) -> None:
        self._output = output
        self._header = header
        self._cipher = key.cipher(header)

    def write_segments(self, indexes: range, plain: Callable[[int, int], memoryview]) -> None:
        """Write whole segments, short of the last. `plain` gives the bytes between two offsets."""
        with stream.scratch() as buffer:
            for index in indexes:
                data = plain(stream.plain_start(index), stream.plain_start(index + 1))
                sealed = self._cipher.encrypt_into(index, False, data, buffer)
                self._output.write(self._offset(index), sealed)
        self._output.start_write_back(self._offset(indexes.start), self._offset(indexes.stop))

    def finish(self, last: int, plain: bytes | memoryview) -> None:
        """Write the last segment and the headers."""
        headers = self._header + self._cipher.header
        sealed = self._cipher.encrypt(last, True, plain)
        if last:
            self._output.write(self._offset(last), sealed)
        self._output.write(0, headers if last else headers + sealed)

    def write_all(self, plain: memoryview) -> None:
        last = stream.last_segment(len(plain))
        self.write_segments(range(last), lambda start, end: plain[start:end])
        self.finish(last, plain[stream.plain_start(last) :])

    def _offset(self, index: int) -> int:
        return len(self._header) + stream.sealed_start(index)
