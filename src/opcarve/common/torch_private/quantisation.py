"""The operators that PT2E's `convert_pt2e` puts in a graph. torch defines them in a private module."""

from importlib import import_module
from typing import Any

import torch

_DEFINITIONS = "torch.ao.quantization.fx._decomposed"


def decomposed_operators() -> Any:
    """`torch.ops.quantized_decomposed`, with its operators defined."""
    import_module(_DEFINITIONS)
    return torch.ops.quantized_decomposed


def affine_grid_per_token(x: torch.Tensor, dtype: torch.dtype) -> Any:
    """What `choose_qparams_per_token_asymmetric` computes, in ordinary operators."""
    return import_module(_DEFINITIONS)._choose_qparams_per_token_asymmetric_impl(x, dtype)
