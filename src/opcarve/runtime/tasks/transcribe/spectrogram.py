"""Whisper's log-mel spectrogram, computed a block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...arrays import Array
from ..windows import SlidingWindow

BLOCK_FRAMES = 500
DYNAMIC_RANGE = 8
"""The quietest value is clamped to this many powers of ten below the loudest of the whole recording."""


def normalise_log_mels(log_mels: Array, peak: float) -> Array:
    """Return the encoder's input for a part of a recording whose largest log-mel value is `peak`."""
    features: Array = np.maximum(log_mels, peak - DYNAMIC_RANGE)
    features += 4
    features /= 4
    return features


@dataclass(frozen=True, kw_only=True)
class Spectrogram:
    """The settings of Whisper's feature extractor, with the methods that apply them."""

    frame_length: int
    hop: int
    window_frames: int
    """How many frames the encoder takes. Shorter audio is padded with silence."""
    filters: list[tuple[int, list[float]]]
    """Each mel filter, as the first frequency bin that it weighs and its weights from there on."""

    def _padded(self, blocks: Iterator[Array]) -> Iterator[Array]:
        missing = self.window_frames * self.hop
        for block in blocks:
            missing -= len(block)
            yield block
        if missing > 0:
            yield np.zeros(missing, np.float32)

    def _frames(self, blocks: Iterator[Array]) -> Iterator[Array]:
        """Yield groups of frames, one centred on every hop but the last. The recording is reflected at both ends."""
        samples = SlidingWindow(self._padded(blocks))
        half = self.frame_length // 2
        for centre in count(0, BLOCK_FRAMES * self.hop):
            start = max(centre - half, 0)
            stop = centre - half + BLOCK_FRAMES * self.hop + self.frame_length
            part = samples.take(start, stop)
            is_last = len(part) < stop - start
            part = np.pad(part, (0 if centre else half, half if is_last else 0), "reflect")
            frames = sliding_window_view(part, self.frame_length)[:: self.hop][:-1]
            if len(frames):
                yield frames
            if is_last:
                return

    def log_mels(self, blocks: Iterator[Array]) -> Iterator[Array]:
        """Turn blocks of samples into blocks of float32 [mels, frames], which are yet to be normalised."""
        hann_window = np.hanning(self.frame_length + 1)[:-1].astype(np.float32)
        filters = [(first, np.array(weights, np.float32)) for first, weights in self.filters]
        for frames in self._frames(blocks):
            spectrum = np.fft.rfft(frames * hann_window)
            power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T, np.float32)
            # Band by band: a matrix product would wake NumPy's own threads, which then spin beside the model's.
            mels = [np.einsum("f,ft->t", weights, power[first : first + len(weights)]) for first, weights in filters]
            yield np.log10(np.maximum(mels, 1e-10))
