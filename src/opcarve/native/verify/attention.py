"""The reference for attention in bfloat16 (see rounded.py).

The kernel rounds its operands, which are watched, and then its softmax's weights, which never reach memory. A weight
near a tie may round either way. So the reference takes the build's result wherever those ties can explain it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from opcarve.common.compare import RTOL
from opcarve.common.torch_private.graphs import named_arguments
from opcarve.native.frontend.constant_uses import node_key
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.program import AttentionBuffers
from opcarve.native.kernels.matmul.bfloat16 import bfloat16_steps

_RTOL = RTOL["float32"]


def _to_bfloat16(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().to(x.dtype)


def _repeated(heads: torch.Tensor, count: int) -> torch.Tensor:
    """Each head serves a run of the query's."""
    return heads if heads.dim() < 3 else heads.repeat_interleave(count // heads.shape[-3], -3)


def _as_the_build_rounded(own: torch.Tensor, held: torch.Tensor | None) -> torch.Tensor:
    if held is None:
        return _to_bfloat16(own)
    allowed = bfloat16_steps(own) / 2 + _RTOL * (own.abs() + own.square().mean(-1, keepdim=True).sqrt())
    return torch.where((held - own).abs() <= allowed, held.to(own.dtype), own)


def _scores(query: torch.Tensor, key: torch.Tensor, given: Mapping[str, Any]) -> torch.Tensor:
    scale = 1 / math.sqrt(query.shape[-1]) if given["scale"] is None else given["scale"]
    scores: torch.Tensor = query @ key.mT * scale
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if given["is_causal"] else given["attn_mask"]
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _attention(given: Mapping[str, Any], plain: torch.Tensor, held: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """`held` has the build's query, key, value and result, or None for each if the build cannot be watched."""
    heads = plain.shape[-3] if plain.dim() > 2 else 1
    query, key, value = (
        _as_the_build_rounded(_repeated(given[name], heads), None if own is None else _repeated(own, heads))
        for name, own in zip(("query", "key", "value"), held, strict=False)
    )
    scores = _scores(query, key, given)
    weights = (scores - scores.amax(-1, keepdim=True).nan_to_num(neginf=0)).exp()
    totals = weights.sum(-1, keepdim=True).clamp(min=1)  # A query that sees no key gives zeros.
    result = _to_bfloat16(weights) @ value / totals
    if (taken := held[-1]) is None:
        return result
    taken = taken.transpose(-2, -3) if taken.dim() > 2 else taken
    near_ties = _to_bfloat16(weights * (1 + _RTOL)) - _to_bfloat16(weights * (1 - _RTOL))
    allowed = (near_ties + _RTOL * weights) @ value.abs() / totals
    return torch.where((taken - result).abs() <= allowed, taken, result)


class AttentionChanges:
    """Replaces the results of attention during one pass of the exported programs."""

    def __init__(
        self, buffers: Mapping[int, AttentionBuffers], held: Mapping[Buffer, Sequence[torch.Tensor]] | None
    ) -> None:
        self._is_watched = held is not None
        self._held: dict[int | None, list[Iterator[torch.Tensor]]] = {
            key: [iter((held or {}).get(buffer, ())) for buffer in (*own.operands, own.result)]
            for key, own in buffers.items()
            if own.result
        }

    def result(self, node: Node, arguments: Sequence[Any], plain: Any) -> Any:
        if node_key(node) not in self._held or (plain.dtype == torch.float64 and not self._is_watched):
            return plain
        given = named_arguments(torch.ops.aten.scaled_dot_product_attention.default, tuple(arguments), node.kwargs)
        held = [next(values, None) for values in self._held[node_key(node)]]
        if held[-1] is not None and held[-1].numel() != plain.numel():  # The build took another branch.
            return plain
        return torch.empty_like(plain).copy_(_attention(given, plain, held))  # The views that follow need its strides.
