"""This module measures a quantised build against the model in full precision, in the terms that suit an output."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.fx import Node

from opcarve.capture.graph.calls import op_name
from opcarve.common.compare import as_array
from opcarve.common.records.build import Quality

Kind = Literal["features", "logits", "probabilities"]

_KIND_BY_OPERATOR: dict[str, Kind] = {
    "linear": "logits",
    "addmm": "logits",
    "mm": "logits",
    "matmul": "logits",
    "_log_softmax": "logits",
    "_softmax": "probabilities",
}
_KIND_PRESERVING = ("_to_copy", "clone", "add", "mul", "div")
"""With only one tensor among their operands, these leave logits as logits."""
_MAX_VECTOR_RANK = 3
"""An output with more axes is a batch of images or volumes, and not of vectors."""
_PART_ELEMENTS = 1 << 18
_LEAST_PROBABILITY = 1e-30
_LEAST_LOG_PROBABILITY = -1e4


def kind_of(name: str | None, node: Node) -> Kind:
    """Return what an output of a decomposed graph holds, going by its name or else by the operator that gives it."""
    if name and "logits" in name:
        return "logits"
    while node.op == "call_function":
        operator = op_name(node.target).rpartition("::")[2].partition(".")[0]
        tensors = [operand for operand in node.all_input_nodes if isinstance(operand.meta.get("val"), torch.Tensor)]
        preserves_kind = getattr(node.target, "is_view", False) or operator in _KIND_PRESERVING
        if len(tensors) != 1 or not preserves_kind:
            return _KIND_BY_OPERATOR.get(operator, "features")
        (node,) = tensors
    return "features"


def log_probabilities(output: torch.Tensor, kind: Kind) -> torch.Tensor:
    """Return log-probabilities along the last axis. They have a floor, which keeps their differences finite."""
    logits = output.clamp(min=_LEAST_PROBABILITY).log() if kind == "probabilities" else output
    return logits.log_softmax(-1).clamp(min=_LEAST_LOG_PROBABILITY)


def _rows(value: Any) -> Iterator[torch.Tensor]:
    """Yield the vectors along the last axis, or for images and volumes one for every item of the batch, in parts."""
    array = np.atleast_1d(as_array(value))
    rows = array.reshape(len(array), -1) if array.ndim > _MAX_VECTOR_RANK else array.reshape(-1, array.shape[-1])
    count = max(1, _PART_ELEMENTS // rows.shape[1])
    return (torch.from_numpy(rows[start : start + count].astype(np.float64)) for start in range(0, len(rows), count))


def _cosines(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the cosine of every pair of rows, leaving out rows of zeros, a mask's lowest floats and NaN."""
    ordinary = expected.abs() < torch.finfo(torch.float32).max / 4
    actual, expected = actual.where(ordinary, 0), expected.where(ordinary, 0)
    return torch.cosine_similarity(actual, expected, eps=1e-300)[expected.any(-1)]


def _kl_divergences(actual: torch.Tensor, expected: torch.Tensor, kind: Kind) -> torch.Tensor:
    actual, expected = log_probabilities(actual, kind), log_probabilities(expected, kind)
    return (expected.exp() * (expected - actual)).sum(-1).nan_to_num(0)


def quality_of(entry: str, output: str, kind: Kind, pairs: Sequence[tuple[Any, Any]]) -> Quality | None:
    """Measure an output from pairs of the build's value and the model's. Return None unless it holds floats."""
    cosines, agreements, divergences = [], [], []
    samples = 0
    for actual_value, expected_value in pairs:
        array = as_array(expected_value)
        if array.dtype.kind != "f" or not array.size:
            continue
        samples += 1
        for actual, expected in zip(_rows(actual_value), _rows(expected_value), strict=True):
            cosines.append(_cosines(actual, expected))
            if kind != "features" and expected.shape[-1] > 1 and array.ndim <= _MAX_VECTOR_RANK:
                agreements.append((actual.argmax(-1) == expected.argmax(-1)).double())
                divergences.append(_kl_divergences(actual, expected, kind))
    if not any(map(len, cosines)):
        return None
    return Quality(
        entry=entry,
        output=output,
        samples=samples,
        cosine=float(torch.cat(cosines).mean()),
        top1_agreement=float(torch.cat(agreements).mean()) if agreements else None,
        kl_divergence=float(torch.cat(divergences).mean()) if divergences else None,
    )
