"""What a model of speech is verified on, and how its transcripts are compared."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from opcarve.reference.raw_samples import as_recordings
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.audio import read_audio
from opcarve.tasks.recipe import Comparison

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


def swelling_babble(length: int, rate: int) -> Array:
    """Ever louder, from next to nothing, so that it shows whether a step looks at one window or at all of them."""
    return np.asarray(np.resize(babble(1, rate), length) * np.geomspace(1e-4, 1, length), np.float32)


def given_sounds(samples: Mapping[str, Any], rate: int) -> dict[str, Array]:
    sources = as_recordings(samples)
    return {label: read_audio(source, rate, label=label) for label, source in sources.items()}


def has_tie(logits: Tensor) -> bool:
    """Whether in any row rounding may decide which token is best."""
    best = logits.topk(2).values
    return bool((best[..., 0] - best[..., 1] < _TIE * logits[logits.isfinite()].abs().max()).any())


def texts_compared(
    label: str, actual: str, expected: str, met_tie: bool, figure: float | None, weight: int
) -> Iterator[Comparison]:
    """Nothing, if they differ after the reference met a tie, so that neither is wrong, and there is no figure."""
    if actual == expected or not met_tie or figure is not None:
        difference = None if actual == expected else f"the transcript is {actual[:200]!r}, not {expected[:200]!r}"
        yield Comparison(label=label, difference=difference, figure=figure, weight=weight)


def are_close(features: Array, expected: Array) -> bool:
    return features.shape == expected.shape and bool(np.abs(features - expected).max() <= 1e-3)
