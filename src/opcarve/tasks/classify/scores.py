"""What classifying texts and pictures share: labels, and how logits become scores."""

from typing import Any

import numpy as np

from opcarve.tasks.recipe import Comparison
from opcarve.tasks.shared.measures import label_agreement
from opcarve.tasks.shared.text_encoder import numbers_compared


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label.get(place, f"LABEL_{place}")) for place in range(config.num_labels)]


def pipeline_activation(config: Any) -> str:
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def answers_compared(label: str, actual: list[dict[str, Any]], expected: list[dict[str, Any]]) -> Comparison:
    """Two labels may have one name, so the scores are compared in the order of the names, and then of their size."""
    ours, theirs = (sorted((str(item["label"]), item["score"]) for item in answer) for answer in (actual, expected))
    if [name for name, _ in ours] != [name for name, _ in theirs]:
        return Comparison(label=label, difference="the labels differ", exact=True)
    our_scores, their_scores = np.array([score for _, score in ours]), np.array([score for _, score in theirs])
    return numbers_compared(label, our_scores, their_scores, label_agreement(our_scores, their_scores))
