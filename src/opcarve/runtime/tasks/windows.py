"""Overlapping windows over a long signal, of which only the part in use is held in memory."""

from collections.abc import Callable, Iterator

import numpy as np

from ...errors import InputError
from ..arrays import Array

BlockReader = Callable[[], Iterator[Array]]
"""A function that reads a signal from its start, in one or more blocks whose last axis is time."""

MAX_KEPT_BYTES = 16 << 20
"""A signal up to this size is read once and kept: 4 minutes of samples at 16 kHz, or 8 of Whisper's spectrogram."""


class SlidingWindow:
    """A sliding window moves forward over a stream of blocks, and drops what it has passed."""

    def __init__(self, blocks: Iterator[Array]) -> None:
        self._blocks = blocks
        self._buffer = next(blocks)
        self._buffer_start = 0

    def take(self, start: int, stop: int) -> Array:
        """Return the signal from `start`, which must never go back, to `stop` or to the signal's end."""
        parts = [self._buffer]
        end = self._buffer_start + self._buffer.shape[-1]
        while end < stop and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            end += block.shape[-1]
        joined = np.concatenate(parts, axis=-1) if len(parts) > 1 else self._buffer
        self._buffer = joined[..., start - self._buffer_start :]
        self._buffer_start = min(start, end)
        return self._buffer[..., : stop - start]


class Signal:
    """A signal is read through once, for its length, its peak and any faults, and after that a window at a time."""

    def __init__(self, read: BlockReader) -> None:
        self.length = 0
        self.peak = -np.inf
        kept_blocks = []
        total_bytes = 0
        for block in read():
            self.length += block.shape[-1]
            self.peak = max(self.peak, block.max())
            total_bytes += block.nbytes
            if total_bytes <= MAX_KEPT_BYTES:
                kept_blocks.append(block)
        self._window = SlidingWindow(iter(kept_blocks) if total_bytes <= MAX_KEPT_BYTES else read())

    def take(self, start: int, stop: int) -> Array:
        """Return the signal from `start`, which must never go back, to `stop` or to the signal's end."""
        stop = min(stop, self.length)
        window = self._window.take(start, stop)
        if window.shape[-1] != stop - start:
            raise InputError("the audio became shorter while it was read; give a file that nothing is writing to")
        return window
