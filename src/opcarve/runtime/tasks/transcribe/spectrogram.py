"""Whisper's log-mel spectrogram."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opcarve.runtime.arrays import Array

FRAMES_AT_ONCE = 500
DECADES = 8
"""How far below the loudest value the quietest may lie."""


@dataclass(frozen=True, kw_only=True)
class Spectrogram:
    frame_length: int
    hop: int
    window_frames: int
    """How many frames the encoder takes. Shorter audio is padded with silence."""
    filters: list[tuple[int, list[float]]]
    """For each mel, the first frequency that it weighs, and the weights."""

    def of(self, samples: Array) -> Array:
        """float32 [mels, frames]."""
        whole = np.pad(samples, (0, max(self.window_frames * self.hop - len(samples), 0)))
        frames = sliding_window_view(np.pad(whole, self.frame_length // 2, "reflect"), self.frame_length)
        frames = frames[:: self.hop][:-1]
        taper = np.hanning(self.frame_length + 1)[:-1].astype(np.float32)
        filters = [(first, np.array(weights, np.float32)) for first, weights in self.filters]
        mels = np.empty((len(filters), len(frames)), np.float32)
        for start in range(0, len(frames), FRAMES_AT_ONCE):
            block = slice(start, start + FRAMES_AT_ONCE)
            spectrum = np.fft.rfft(frames[block] * taper)
            power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T, np.float32)
            # Band by band: a matrix product would wake NumPy's own threads, which then spin beside the model's.
            for row, (first, weights) in zip(mels, filters, strict=True):
                row[block] = np.einsum("f,ft->t", weights, power[first : first + len(weights)])
        decades = np.log10(np.maximum(mels, 1e-10))
        return np.asarray((np.maximum(decades, decades.max() - DECADES) + 4) / 4)
