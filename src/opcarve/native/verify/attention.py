"""The reference for attention in bfloat16 (see rounded.py).

The kernel rounds its operands, which can be observed, and then its softmax's weights, which never reach memory. A
weight near a tie may round either way. So the reference takes the build's result wherever those ties can explain it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from opcarve.common.compare import RTOL
from opcarve.common.torch_private.graphs import named_arguments
from opcarve.native.frontend.constant_uses import node_key
from opcarve.native.ir.program import AttentionBuffers
from opcarve.native.kernels.matmul.bfloat16 import bfloat16_steps
from opcarve.native.verify.observing import Recorded

_RTOL = RTOL["float32"]


def _to_bfloat16(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().to(x.dtype)


def _repeat_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    """Repeat each head of a key or a value for its group of the query's heads."""
    return x if x.dim() < 3 else x.repeat_interleave(heads // x.shape[-3], -3)


def _rounded_operand(operand: torch.Tensor, builds: torch.Tensor | None, heads: int) -> torch.Tensor:
    """Return an operand in bfloat16: as the build has it wherever that is a right rounding, and else unrounded."""
    exact = _repeat_heads(operand, heads)
    if builds is None:
        return _to_bfloat16(exact)
    builds = _repeat_heads(builds, heads)
    allowed = bfloat16_steps(exact) / 2 + _RTOL * (exact.abs() + exact.square().mean(-1, keepdim=True).sqrt())
    return torch.where((builds - exact).abs() <= allowed, builds.to(exact.dtype), exact)


def _scores(query: torch.Tensor, key: torch.Tensor, arguments: Mapping[str, Any]) -> torch.Tensor:
    scale = 1 / math.sqrt(query.shape[-1]) if arguments["scale"] is None else arguments["scale"]
    scores: torch.Tensor = query @ key.mT * scale
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if arguments["is_causal"] else arguments["attn_mask"]
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _attention(arguments: Mapping[str, Any], heads: int, recorded: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """Compute attention as the kernel rounds it. `recorded` has the build's query, key, value and result, or Nones."""
    *builds_operands, builds_result = recorded
    query, key, value = (
        _rounded_operand(arguments[name], builds, heads)
        for name, builds in zip(("query", "key", "value"), builds_operands, strict=True)
    )
    scores = _scores(query, key, arguments)
    weights = (scores - scores.amax(-1, keepdim=True).nan_to_num(neginf=0)).exp()
    totals = weights.sum(-1, keepdim=True).clamp(min=1)  # A query that sees no key gives zeros.
    result = _to_bfloat16(weights) @ value / totals
    if builds_result is None:
        return result
    if builds_result.dim() > 2:  # The build has the rows before the heads.
        builds_result = builds_result.transpose(-2, -3)
    near_ties = _to_bfloat16(weights * (1 + _RTOL)) - _to_bfloat16(weights * (1 - _RTOL))
    allowed = (near_ties + _RTOL * weights) @ value.abs() / totals
    return torch.where((builds_result - result).abs() <= allowed, builds_result, result)


class AttentionHooks:
    """AttentionHooks replaces the results of attention in bfloat16, during one pass of the exported programs."""

    def __init__(self, attentions: Mapping[int, AttentionBuffers], recorded: Recorded | None) -> None:
        self._is_observed = recorded is not None
        self._recorded: dict[int | None, list[Iterator[torch.Tensor]]] = {
            key: [iter((recorded or {}).get(buffer, ())) for buffer in (*buffers.operands, buffers.result)]
            for key, buffers in attentions.items()
            if buffers.result
        }

    def result(self, node: Node, arguments: Sequence[Any], plain: Any) -> Any:
        if node_key(node) not in self._recorded or (plain.dtype == torch.float64 and not self._is_observed):
            return plain
        recorded = [next(values, None) for values in self._recorded[node_key(node)]]
        if recorded[-1] is not None and recorded[-1].numel() != plain.numel():  # The build took another branch.
            return plain
        named = named_arguments(torch.ops.aten.scaled_dot_product_attention.default, tuple(arguments), node.kwargs)
        heads = plain.shape[-3] if plain.dim() > 2 else 1
        return torch.empty_like(plain).copy_(_attention(named, heads, recorded))  # Later views need these strides.
