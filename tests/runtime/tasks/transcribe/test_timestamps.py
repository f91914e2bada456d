"""Whisper's rules for timestamps."""

import numpy as np
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from opcarve.runtime.tasks.transcribe.timestamps import Timestamps


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=8))
def test_timestamps_are_filtered_as_transformers_does(seeds):
    end, first = 5, 10
    config = transformers.GenerationConfig(eos_token_id=end, no_timestamps_token_id=9, max_initial_timestamp_index=3)
    reference, generated = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1), []
    for seed in seeds:
        logits = np.random.default_rng(seed).normal(0, 3, 40).astype(np.float32)
        logits[:end] += 4
        expected = reference(torch.tensor([[6, *generated]]), torch.tensor(logits)[None])[0].numpy()
        Timestamps(first=first, latest_start=3, frames_per_step=2).filter_logits(logits, generated, end)
        np.testing.assert_array_equal(logits, expected)
        generated.append(int(logits.argmax()))


def test_a_window_always_moves_on():
    timestamps = Timestamps(first=10, latest_start=3, frames_per_step=2)
    assert timestamps.complete_segments([10, 1, 14, 14, 2], 100) == ([10, 1], 8)
    assert timestamps.complete_segments([1, 10, 10, 2], 100) == ([1], 100)
