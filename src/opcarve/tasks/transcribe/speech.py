"""The audio that a speech model is verified on, and how its transcripts are compared."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from opcarve.reference.raw_samples import RawSamples, as_recordings
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.audio import read_audio
from opcarve.tasks.recipe import Comparison

SYNTHETIC_SPEECH = "synthetic speech"
"""The label of the audio that every speech model is verified on."""

_VOWEL_FORMANTS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480), (570, 840, 2410))
"""The three resonances of each of five vowels, in Hz."""
_FORMANT_WIDTH = 80
_HARMONICS = 23
_SYLLABLES_PER_SECOND = 3
_TIE = 2e-5
"""Two logits that are nearer than this share of the largest may change places by rounding alone."""
_FEATURE_TOLERANCE = 1e-3


def synthetic_speech(seconds: float, rate: int) -> Array:
    """Return seeded vowels over faint noise: no words, but sound with the loudness and the spectrum of speech."""
    generator = np.random.default_rng(0)
    time = np.arange(rate // _SYLLABLES_PER_SECOND) / rate
    syllables = []
    for _ in range(int(seconds * _SYLLABLES_PER_SECOND) + 1):
        pitch = generator.uniform(100, 160)
        harmonics = pitch * np.arange(1, _HARMONICS + 1)[:, None]
        distances = (harmonics - generator.choice(_VOWEL_FORMANTS)) / _FORMANT_WIDTH
        strengths = (1 / (1 + distances**2)).sum(axis=1, keepdims=True)
        falling = 1 - time / 5  # The pitch falls over a syllable.
        voice = (strengths * np.sin(2 * np.pi * harmonics * time * falling)).sum(axis=0)
        syllables.append(0.1 * voice * np.hanning(len(time)) + generator.normal(0, 0.002, len(time)))
    return np.resize(np.concatenate(syllables), round(seconds * rate)).astype(np.float32)


def swelling_speech(length: int, rate: int) -> Array:
    """Return `length` samples that grow ever louder, which shows whether a step looks at one window or at all."""
    return np.asarray(np.resize(synthetic_speech(1, rate), length) * np.geomspace(1e-4, 1, length), np.float32)


def read_recordings(samples: RawSamples, rate: int) -> dict[str, Array]:
    """Return the user's recordings by label, as samples at `rate`."""
    return {label: read_audio(source, rate, label=label) for label, source in as_recordings(samples).items()}


def has_tie(logits: Tensor) -> bool:
    """Return whether rounding may decide which token is best, in any row."""
    top_two = logits.topk(2).values
    margins = top_two[..., 0] - top_two[..., 1]
    return bool((margins < _TIE * logits[logits.isfinite()].abs().max()).any())


def compare_transcripts(
    label: str, actual: str, expected: str, met_tie: bool, figure: float | None, weight: int
) -> Iterator[Comparison]:
    """Yield the comparison of two transcripts.

    If they differ after the reference met a tie, neither is wrong, and nothing is yielded unless there is a figure.
    """
    if actual == expected or not met_tie or figure is not None:
        difference = None if actual == expected else f"the transcript is {actual[:200]!r}, not {expected[:200]!r}"
        yield Comparison(label=label, difference=difference, figure=figure, weight=weight)


def features_are_close(actual: Array, expected: Array) -> bool:
    """Return whether two inputs of a speech model differ by no more than rounding."""
    return actual.shape == expected.shape and bool(np.abs(actual - expected).max() <= _FEATURE_TOLERANCE)
