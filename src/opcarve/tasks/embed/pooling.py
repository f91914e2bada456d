"""Pooling a vector for each token into one for the text, in each of sentence-transformers' modes."""

from collections.abc import Sequence

import torch
from torch import Tensor

MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Each mode by the flag that older files set for it, in the order in which the modes' results are concatenated."""


def _token_weights(mode: str, mask: Tensor) -> Tensor:
    """Return each token's share in the result, for any mode but `max`."""
    positions = torch.arange(1, mask.shape[1] + 1).to(mask.dtype)
    if mode in ("cls", "lasttoken"):  # All the weight goes to the first or the last token that the mask keeps.
        ranks = mask * (positions if mode == "lasttoken" else 1 / positions)
        return mask * (ranks == ranks.amax(1, keepdim=True))
    weights = mask * positions if mode == "weightedmean" else mask
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    return weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _pool(vectors: Tensor, mode: str, mask: Tensor) -> Tensor:
    if mode == "max":
        return vectors.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    return (vectors * _token_weights(mode, mask.to(vectors.dtype))[..., None]).sum(1)


def pool_batch(vectors: Tensor, modes: Sequence[str], mask: Tensor) -> Tensor:
    """Pool [texts, tokens, width] over the tokens that `mask` keeps, and concatenate the results of the modes."""
    return torch.cat([_pool(vectors, mode, mask) for mode in modes], dim=1)
