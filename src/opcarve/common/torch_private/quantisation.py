"""This module exposes the operators that PT2E's `convert_pt2e` puts in a graph, which torch defines privately."""

from importlib import import_module
from typing import Any

import torch

_DEFINITIONS = "torch.ao.quantization.fx._decomposed"


def decomposed_operators() -> Any:
    """Return `torch.ops.quantized_decomposed`, with its operators defined."""
    import_module(_DEFINITIONS)
    return torch.ops.quantized_decomposed


def qparams_per_token(x: torch.Tensor, dtype: torch.dtype) -> Any:
    """Compute the scales and zero points of `choose_qparams_per_token_asymmetric`, in ordinary operators."""
    return import_module(_DEFINITIONS)._choose_qparams_per_token_asymmetric_impl(x, dtype)
