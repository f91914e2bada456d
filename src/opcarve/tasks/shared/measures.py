"""How near a quantised build's answers must be to the reference's: a measure for each kind of answer, and its bound."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opcarve.common.records.task import TaskQuality
from opcarve.runtime.arrays import Array


@dataclass(frozen=True, kw_only=True)
class Measure:
    """A measure sums up the figures of many answers in one, and has the default bounds for that."""

    name: str
    """The words that stand before the figure in the build's summary."""
    bound: float
    """The default for weights of 8 bits or more."""
    bound_with_4_bits: float
    higher_is_better: bool = False
    takes_worst: bool = False
    """Whether the build's figure is that of its worst answer. Otherwise it is the weighted mean."""

    def evaluate(self, figures: Sequence[float], weights: Sequence[float], bound: float) -> TaskQuality:
        """Return the build's figure, given those of its answers, and whether it is within the bound."""
        if self.takes_worst:
            figure = np.min(figures) if self.higher_is_better else np.max(figures)
        else:
            figure = np.average(figures, weights=weights)
        ok = figure >= bound if self.higher_is_better else figure <= bound  # NaN fails both.
        return TaskQuality(measure=self.name, figure=float(figure), bound=bound, ok=bool(ok))


KL_DIVERGENCE = Measure(name="mean KL divergence", bound=0.05, bound_with_4_bits=0.5)
COSINE = Measure(name="lowest cosine", bound=0.98, bound_with_4_bits=0.9, higher_is_better=True, takes_worst=True)
LABEL_AGREEMENT = Measure(name="mean agreement of labels", bound=0.93, bound_with_4_bits=0.8, higher_is_better=True)


def _log_softmax(logits: Array) -> Array:
    logits = np.asarray(logits, np.float64)
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def kl_divergence(actual_logits: Array, expected_logits: Array) -> float:
    """Return the mean over rows of the divergence of the build's distribution from the reference's, in nats."""
    actual, expected = _log_softmax(actual_logits), _log_softmax(expected_logits)
    possible = expected > -np.inf
    total = np.sum(np.exp(expected[possible]) * (expected[possible] - actual[possible]))
    return float(total / (expected.size // expected.shape[-1]))


def cosine(actual: Array, expected: Array) -> float:
    """Return the cosine similarity of two vectors: 1 if both are zero, and 0 if only one is."""
    if not (actual.any() or expected.any()):
        return 1.0
    lengths = float(np.linalg.norm(actual)) * float(np.linalg.norm(expected))
    return float(np.dot(actual, expected)) / lengths if lengths else 0.0


def label_agreement(actual: Array, expected: Array) -> float:
    """Return the share of probability that stays with its label, or for other scores 1 less the largest change.

    A count of changed winners would blame a sound build for a near tie, and says nothing where there is one label.
    """
    changes = np.abs(actual - expected)
    is_distribution = len(expected) > 1 and expected.min() >= 0 and abs(expected.sum() - 1) < 1e-4
    if is_distribution:
        return 1 - float(changes.sum()) / 2
    return 1 - float(changes.max()) / max(1.0, float(np.abs(expected).max()))
