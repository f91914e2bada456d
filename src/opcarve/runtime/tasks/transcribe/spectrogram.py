"""Whisper's log-mel spectrogram."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.windows import SlidingWindow

FRAMES_AT_ONCE = 500
DECADES = 8
"""How far below the loudest value of the whole recording the quietest may lie."""


def scaled(log_mels: Array, peak: float) -> Array:
    """The encoder's input for a part of a recording whose largest log-mel value is `peak`."""
    features: Array = np.maximum(log_mels, peak - DECADES)
    features += 4
    features /= 4
    return features


@dataclass(frozen=True, kw_only=True)
class Spectrogram:
    frame_length: int
    hop: int
    window_frames: int
    """How many frames the encoder takes. Shorter audio is padded with silence."""
    filters: list[tuple[int, list[float]]]
    """For each mel, the first frequency that it weighs, and the weights."""

    def _padded(self, blocks: Iterator[Array]) -> Iterator[Array]:
        missing = self.window_frames * self.hop
        for block in blocks:
            missing -= len(block)
            yield block
        if missing > 0:
            yield np.zeros(missing, np.float32)

    def _frames(self, blocks: Iterator[Array]) -> Iterator[Array]:
        """Groups of frames, one centred on every hop but the last. The recording is reflected at both ends."""
        samples, half = SlidingWindow(self._padded(blocks)), self.frame_length // 2
        for centre in count(0, FRAMES_AT_ONCE * self.hop):
            start, stop = max(centre - half, 0), centre - half + FRAMES_AT_ONCE * self.hop + self.frame_length
            part = samples.take(start, stop)
            is_last = len(part) < stop - start
            part = np.pad(part, (0 if centre else half, half if is_last else 0), "reflect")
            if len(frames := sliding_window_view(part, self.frame_length)[:: self.hop][:-1]):
                yield frames
            if is_last:
                return

    def log_mels(self, blocks: Iterator[Array]) -> Iterator[Array]:
        """Blocks of samples to blocks of float32 [mels, frames], which are yet to be `scaled`."""
        taper = np.hanning(self.frame_length + 1)[:-1].astype(np.float32)
        filters = [(first, np.array(weights, np.float32)) for first, weights in self.filters]
        for frames in self._frames(blocks):
            spectrum = np.fft.rfft(frames * taper)
            power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T, np.float32)
            # Band by band: a matrix product would wake NumPy's own threads, which then spin beside the model's.
            mels = [np.einsum("f,ft->t", weights, power[first : first + len(weights)]) for first, weights in filters]
            yield np.log10(np.maximum(mels, 1e-10))

    def of(self, samples: Array) -> Array:
        """The encoder's input for a whole recording, as float32 [mels, frames]."""
        log_mels = np.concatenate(list(self.log_mels(iter([samples]))), axis=1)
        return scaled(log_mels, log_mels.max())
