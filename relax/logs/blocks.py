"""Cuts a stream of bytes into blocks of whole lines, in bounded memory."""

import codecs

BLOCK = 1 << 20
# A line longer than a block is cut down to this many bytes from each end.
_END = 32 << 10


class Blocks:
    """Collects bytes. A carriage return ends a line too, so that a progress bar cannot grow without limit."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._started = False

    def __len__(self) -> int:
        return len(self._buffer)

    def add(self, data: bytes) -> None:
        self._buffer += data
        if not self._started and len(self._buffer) >= len(codecs.BOM_UTF8):
            self._started = True
            self._buffer = self._buffer.removeprefix(codecs.BOM_UTF8)

    def take(self) -> bytes:
        """Removes and returns the whole lines collected so far."""
        buffer = self._buffer
        end = buffer.rfind(b"\n") + 1
        if len(buffer) - end >= BLOCK:
            end = max(end, buffer.rfind(b"\r") + 1)
        block = bytes(buffer[:end])
        del buffer[:end]
        if len(buffer) >= BLOCK:
            buffer[_END:-_END] = b" [...] "
        return block

    def rest(self) -> bytes:
        """Returns the unfinished last line, without removing it."""
        return bytes(self._buffer)
