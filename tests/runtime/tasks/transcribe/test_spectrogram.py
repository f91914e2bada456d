"""Whisper's spectrogram, against transformers' feature extractor."""

import numpy as np
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from opcarve.runtime.tasks import windows
from opcarve.runtime.tasks.transcribe.spectrogram import Spectrogram, normalise_log_mels

RATE = 16_000


@settings(max_examples=25)
@given(st.sampled_from([1, 16_000, 80_000, 160_000]), st.integers(0, 400), st.integers(300, 90_000))
def test_the_spectrogram_is_transformers_however_the_samples_are_cut_into_blocks(length, more, block):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1, feature_size=20)
    filters = [(0, weights.tolist()) for weights in extractor.mel_filters.T]
    spectrogram = Spectrogram(frame_length=400, hop=160, window_frames=100, filters=filters)
    samples = np.random.default_rng(more).normal(0, 0.1, length + more).astype(np.float32)
    samples[: len(samples) // 2] *= 1e-5
    padding = "longest" if len(samples) > RATE else "max_length"
    expected = extractor(samples, sampling_rate=RATE, truncation=False, padding=padding).input_features[0]
    blocks = np.array_split(samples, range(block, len(samples), block))
    mels = windows.Signal(lambda: spectrogram.log_mels(iter(blocks)))
    np.testing.assert_allclose(normalise_log_mels(mels.take(0, 10_000), mels.peak), expected, atol=1e-4)
