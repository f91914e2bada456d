"""What classifying texts and pictures share: labels, and how logits become scores."""

from typing import Any

import numpy as np
from torch import Tensor

from opcarve.tasks.encoder import numbers_compared
from opcarve.tasks.measures import label_agreement
from opcarve.tasks.recipe import Comparison


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label.get(place, f"LABEL_{place}")) for place in range(config.num_labels)]


def pipeline_activation(config: Any) -> str:
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def scores_compared(
    label: str, answer: list[dict[str, Any]], logits: Tensor, labels: list[str], activation: str
) -> Comparison:
    """Two labels may have one name, so the scores are compared in the order of the names, and then of their size."""
    scores = {"none": logits, "sigmoid": logits.sigmoid(), "softmax": logits.softmax(-1), "tanh": logits.tanh()}
    expected = sorted(zip(labels, scores[activation].tolist(), strict=True))
    actual = sorted((each["label"], each["score"]) for each in answer)
    ours, theirs = np.array([score for _, score in actual]), np.array([score for _, score in expected])
    return numbers_compared(label, ours, theirs, label_agreement(ours, theirs))
