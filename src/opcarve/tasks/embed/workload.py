"""What `bench` times an embedder on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opcarve.reference.raw_samples import RawSamples, as_texts
from opcarve.tasks.benchmark import Workload
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.texts import BENCHMARK_TEXTS


def _largest_cosine_distance(answers: Sequence[Any], expected_answers: Sequence[Any]) -> float:
    actual = np.array(answers, np.float64)
    expected = np.array(expected_answers, np.float64)
    cosines = (actual * expected).sum(axis=1) / (np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1))
    return max(float(1 - cosines.min()), 0.0)


def workload(checkpoint: Checkpoint, samples: RawSamples) -> Workload:
    """Return the user's texts, or else the standard ones."""
    texts = list(as_texts(samples).values() or BENCHMARK_TEXTS)
    return Workload(
        inputs=texts,
        amount=len(texts),
        unit="texts",
        difference_name="the largest cosine distance",
        difference=_largest_cosine_distance,
    )
