"""This module rewrites transformers' dynamic rotary embeddings (dynamic NTK scaling) without branches on positions.

Such a layer stretches its frequencies when a call reaches past the longest length that it has met, and goes back to
the original ones when a call stays within the length that it was trained for. That longest length is its only state.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

_ROPE_UTILS = "transformers.modeling_rope_utils"
_LONGEST = "max_seq_len_cached"


def _dynamic_schemes(layer: torch.nn.Module) -> dict[str | None, str]:
    """Return a layer's dynamic RoPE types by the type of attention layer that they serve. None stands for all."""
    rope_type = vars(layer).get("rope_type") if _LONGEST in vars(layer) else None
    by_layer_type = rope_type if isinstance(rope_type, dict) else {None: rope_type}
    return {key: name for key, name in by_layer_type.items() if isinstance(name, str) and "dynamic" in name}


def _attribute_name(layer_type: str | None, name: str) -> str:
    return f"{layer_type}_{name}" if layer_type else name


def _update_frequencies(layer: Any, layer_type: str | None, length: torch.Tensor, device: torch.device) -> None:
    """Do what transformers' `dynamic_rope_update` does, with `torch.where` for its branches."""
    longest_name = _attribute_name(layer_type, _LONGEST)
    trained_length = layer.original_max_seq_len
    longest = torch.where(length < trained_length, trained_length, torch.maximum(length, getattr(layer, longest_name)))
    compute = sys.modules[_ROPE_UTILS].ROPE_INIT_FUNCTIONS[_dynamic_schemes(layer)[layer_type]]
    stretched, _ = compute(layer.config, device, seq_len=longest, layer_type=layer_type)
    original = getattr(layer, _attribute_name(layer_type, "original_inv_freq"))
    setattr(layer, longest_name, longest)
    setattr(layer, _attribute_name(layer_type, "inv_freq"), torch.where(longest > trained_length, stretched, original))


def _forward(layer: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
    """Update the frequencies, and then run the layer's own `forward` as if its RoPE type were not dynamic."""
    schemes = _dynamic_schemes(layer)
    if layer_type in schemes:
        _update_frequencies(layer, layer_type, position_ids.max() + 1, x.device)
    rope_type = layer.rope_type
    static_type = rope_type | dict.fromkeys(schemes, "default") if isinstance(rope_type, dict) else "default"
    keywords = {"layer_type": layer_type} if layer_type else {}
    with patch.dict(vars(layer), rope_type=static_type):
        return type(layer).forward(layer, x, position_ids, **keywords)


@contextmanager
def dynamic_rope_as_state(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Make the longest length a tensor within the block, so that capture carries it like any other state."""
    with ExitStack() as stack:
        if _ROPE_UTILS in sys.modules:
            layers = dict.fromkeys(layer for module in modules for layer in module.modules() if _dynamic_schemes(layer))
            for layer in layers:
                names = [_attribute_name(layer_type, _LONGEST) for layer_type in _dynamic_schemes(layer)]
                lengths = {name: torch.tensor(int(getattr(layer, name, getattr(layer, _LONGEST)))) for name in names}
                stack.enter_context(patch.dict(vars(layer), lengths, forward=partial(_forward, layer)))
        yield
