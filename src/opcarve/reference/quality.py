"""Is a model with narrow weights still good? What suits each output, against the model in full precision."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.fx import Node

from opcarve.capture.graph.calls import op_name
from opcarve.common.compare import as_array
from opcarve.common.records.build import Quality

Kind = Literal["features", "logits", "probabilities"]

_LAST_OPERATORS: dict[str, Kind] = {
    "linear": "logits",
    "addmm": "logits",
    "mm": "logits",
    "matmul": "logits",
    "_log_softmax": "logits",
    "_softmax": "probabilities",
}
_KEEP_THE_ORDER = ("_to_copy", "clone", "add", "mul", "div")
"""With one tensor among their operands."""


def kind_of(name: str | None, node: Node) -> Kind:
    """What an output of a decomposed graph is: scores if its name says so, or if a product or a softmax gives it."""
    if name and "logits" in name:
        return "logits"
    while True:
        operator = op_name(node.target).rpartition("::")[2].partition(".")[0]
        tensors = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]
        if node.op != "call_function" or len(tensors) != 1:
            break
        if not getattr(node.target, "is_view", False) and operator not in _KEEP_THE_ORDER:
            break
        (node,) = tensors
    return _LAST_OPERATORS.get(operator, "features") if node.op == "call_function" else "features"


def log_probabilities(scores: torch.Tensor, kind: Kind) -> torch.Tensor:
    """Along the last axis. A class that is ruled out gets a very low one, which keeps differences finite."""
    logits = scores.clamp(min=1e-30).log() if kind == "probabilities" else scores
    return logits.log_softmax(-1).clamp(min=-1e4)


def _rows(value: Any) -> torch.Tensor:
    """Vectors along the last axis; of an image or a volume, one for each item of the batch."""
    tensor = torch.from_numpy(np.array(as_array(value), np.float64, ndmin=1))
    return tensor.flatten(1) if tensor.dim() > 3 else tensor.reshape(-1, tensor.shape[-1])


def quality_of(entry: str, output: str, kind: Kind, pairs: Sequence[tuple[Any, Any]]) -> Quality | None:
    """`pairs` are the build's value and the model's, for each sample. None for an output that is not of floats."""
    cosines, agreements, divergences = [], [], []
    for actual, expected in pairs:
        if as_array(expected).dtype.kind != "f" or not as_array(expected).size:
            continue
        got, want = _rows(actual), _rows(expected)
        ordinary = want.abs() < torch.finfo(torch.float32).max / 4  # Not a mask's lowest float, and not NaN.
        a, b = got.where(ordinary, 0), want.where(ordinary, 0)
        cosines.append(torch.cosine_similarity(a, b, eps=1e-300)[b.any(-1)])
        if kind != "features" and want.shape[-1] > 1 and as_array(expected).ndim <= 3:
            agreements.append((got.argmax(-1) == want.argmax(-1)).double())
            ours, theirs = log_probabilities(got, kind), log_probabilities(want, kind)
            divergences.append((theirs.exp() * (theirs - ours)).sum(-1).nan_to_num(0))
    if not sum(map(len, cosines)):
        return None
    return Quality(
        entry=entry,
        output=output,
        samples=len(cosines),
        cosine=float(torch.cat(cosines).mean()),
        top1_agreement=float(torch.cat(agreements).mean()) if agreements else None,
        kl_divergence=float(torch.cat(divergences).mean()) if divergences else None,
    )
