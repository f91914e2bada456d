"""What a model of speech is verified on, and how its transcripts are compared."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from opcarve.reference.media import SOUNDS
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.audio import read_audio
from opcarve.tasks.recipe import Comparison
from opcarve.tasks.samples import media_among

_VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480), (570, 840, 2410))
"""The resonances of each, in Hz."""
_SYLLABLES_A_SECOND = 3
_TIE = 2e-5
"""Two logits that are nearer than this share of the largest may change places by rounding alone."""


def babble(seconds: float, rate: int) -> Array:
    """Seeded vowels over faint noise: no words, but sound with the loudness and the spectrum of speech."""
    generator = np.random.default_rng(0)
    time = np.arange(rate // _SYLLABLES_A_SECOND) / rate
    syllables = []
    for _ in range(int(seconds * _SYLLABLES_A_SECOND) + 1):
        overtones = generator.uniform(100, 160) * np.arange(1, 24)[:, None]
        strengths = (1 / (1 + ((overtones - generator.choice(_VOWELS)) / 80) ** 2)).sum(axis=1, keepdims=True)
        voice = (strengths * np.sin(2 * np.pi * overtones * time * (1 - time / 5))).sum(axis=0)
        syllables.append(0.1 * voice * np.hanning(len(time)) + generator.normal(0, 0.002, len(time)))
    return np.resize(np.concatenate(syllables), round(seconds * rate)).astype(np.float32)


def given_sounds(samples: Mapping[str, Any], rate: int) -> dict[str, Array]:
    sources = media_among(samples, SOUNDS, "audio")
    return {label: read_audio(source, rate, label=label) for label, source in sources.items()}


def has_tie(logits: Tensor) -> bool:
    """Whether in any row rounding may decide which token is best."""
    best = logits.topk(2).values
    return bool((best[..., 0] - best[..., 1] < _TIE * logits[logits.isfinite()].abs().max()).any())


def texts_compared(label: str, actual: str, expected: str, ties: Sequence[bool]) -> Iterator[Comparison]:
    """Nothing, if they differ after the reference met a tie: neither text is then wrong."""
    if actual == expected:
        yield Comparison(label=label, difference=None)
    elif not any(ties):
        yield Comparison(label=label, difference=f"the transcript is {actual[:200]!r}, not {expected[:200]!r}")


def features_compared(label: str, actual: Array, expected: Array) -> Comparison:
    is_equal = actual.shape == expected.shape and np.abs(actual - expected).max() <= 1e-3
    return Comparison(label=label, difference=None if is_equal else "the model's input differs", exact=True)
