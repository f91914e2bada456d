"""What classifying texts and pictures share: the labels, the activation, and the comparison of two answers."""

from typing import Any

import numpy as np

from opcarve.tasks.recipe import Comparison
from opcarve.tasks.shared.measures import label_agreement
from opcarve.tasks.shared.text_encoder import compare_values

Answer = list[dict[str, Any]]
"""A `label` and a `score` for each of the model's labels."""


def labels_of(config: Any) -> list[str]:
    """Return the name of each logit's label."""
    return [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]


def pipeline_activation(config: Any) -> str:
    """Return the name of the function by which transformers' pipeline turns this model's logits into scores."""
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def _by_label(answer: Answer) -> tuple[list[str], Any]:
    """Return an answer's labels and scores, sorted by label and then by score, since two labels may have one name."""
    pairs = sorted((str(item["label"]), item["score"]) for item in answer)
    return [name for name, _ in pairs], np.array([score for _, score in pairs])


def compare_answers(label: str, actual: Answer, expected: Answer) -> Comparison:
    """Compare the build's scores for one input with the reference's."""
    actual_names, actual_scores = _by_label(actual)
    expected_names, expected_scores = _by_label(expected)
    if actual_names != expected_names:
        return Comparison(label=label, difference="the labels differ", exact=True)
    return compare_values(label, actual_scores, expected_scores, label_agreement(actual_scores, expected_scores))
