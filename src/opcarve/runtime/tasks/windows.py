"""Overlapping windows of a long signal, of which only the part in hand is held in memory."""

from collections.abc import Callable, Iterator

import numpy as np

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array

BlockReader = Callable[[], Iterator[Array]]
"""Reads a signal from its start, in one or more blocks whose last axis is time."""

MAX_KEPT_BYTES = 16 << 20
"""A signal up to this size is read once and kept: 4 minutes of samples at 16 kHz, or 8 of Whisper's spectrogram."""


class SlidingWindow:
    """Moves forward over a stream of blocks, and drops what it has passed."""

    def __init__(self, blocks: Iterator[Array]) -> None:
        self._blocks, self._held, self._start = blocks, next(blocks), 0

    def take(self, start: int, stop: int) -> Array:
        """The signal from `start`, which never goes back, to `stop` or to its end."""
        parts, end = [self._held], self._start + self._held.shape[-1]
        while end < stop and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            end += block.shape[-1]
        joined = np.concatenate(parts, axis=-1) if len(parts) > 1 else self._held
        self._held = joined[..., start - self._start :]
        self._start = min(start, end)
        return self._held[..., : stop - start]


class Signal:
    """A signal that is read through once, for its length, its peak and its faults, and then a window at a time."""

    def __init__(self, read: BlockReader) -> None:
        self.length, self.peak = 0, -np.inf
        kept, size = [], 0
        for block in read():
            self.length += block.shape[-1]
            self.peak = max(self.peak, block.max())
            size += block.nbytes
            if size <= MAX_KEPT_BYTES:
                kept.append(block)
        self._window = SlidingWindow(iter(kept) if size <= MAX_KEPT_BYTES else read())

    def take(self, start: int, stop: int) -> Array:
        """The signal from `start`, which never goes back, to `stop` or to its end."""
        stop = min(stop, self.length)
        window = self._window.take(start, stop)
        if window.shape[-1] != stop - start:
            raise InputError("the audio became shorter while it was read; give a file that nothing is writing to")
        return window
