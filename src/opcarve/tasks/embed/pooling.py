"""From a vector for each token to one for the text, in each of sentence-transformers' ways."""

from collections.abc import Sequence

import torch
from torch import Tensor

OLD_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""In the order in which their results are joined."""


def _weights(mode: str, mask: Tensor) -> Tensor:
    """Each token's share in the result."""
    positions = torch.arange(1, mask.shape[1] + 1).to(mask.dtype)
    if mode in ("cls", "lasttoken"):
        ranks = mask * (positions if mode == "lasttoken" else 1 / positions)
        return mask * (ranks == ranks.amax(1, keepdim=True))
    weights = mask * positions if mode == "weightedmean" else mask
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    return weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def pool_batch(vectors: Tensor, modes: Sequence[str], mask: Tensor) -> Tensor:
    """[texts, tokens, width], of which `mask` marks the tokens that count."""
    pooled = [
        vectors.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
        if mode == "max"
        else (vectors * _weights(mode, mask.to(vectors.dtype))[..., None]).sum(1)
        for mode in modes
    ]
    return torch.cat(pooled, dim=1)
