"""transformers' dynamic rotary embeddings (dynamic NTK scaling), without their branches on the positions.

Such a layer stretches its frequencies when a call reaches past the longest length that it has met, and goes back to
the first ones when a call stays within the length that it was trained for. That longest length is its only state.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

_LONGEST = "max_seq_len_cached"


def _dynamic_types(layer: torch.nn.Module) -> dict[str | None, str]:
    """The layer's dynamic schemes, by the type of attention layer that each serves, or under None if it serves all."""
    rope_type = vars(layer).get("rope_type") if _LONGEST in vars(layer) else None
    by_layer_type = rope_type if isinstance(rope_type, dict) else {None: rope_type}
    return {key: name for key, name in by_layer_type.items() if isinstance(name, str) and "dynamic" in name}


def _attribute(layer_type: str | None, name: str) -> str:
    return f"{layer_type}_{name}" if layer_type else name


def _forward(layer: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
    schemes = _dynamic_types(layer)
    if layer_type in schemes:
        longest, frequencies, first_frequencies = (
            _attribute(layer_type, name) for name in (_LONGEST, "inv_freq", "original_inv_freq")
        )
        length, trained = position_ids.max() + 1, layer.original_max_seq_len
        reached = torch.where(length < trained, trained, torch.maximum(length, getattr(layer, longest)))
        compute = sys.modules["transformers.modeling_rope_utils"].ROPE_INIT_FUNCTIONS[schemes[layer_type]]
        stretched, _ = compute(layer.config, x.device, seq_len=reached, layer_type=layer_type)
        setattr(layer, longest, reached)
        setattr(layer, frequencies, torch.where(reached > trained, stretched, getattr(layer, first_frequencies)))
    rope_type = layer.rope_type
    plain = rope_type | dict.fromkeys(schemes, "default") if isinstance(rope_type, dict) else "default"
    with patch.dict(vars(layer), rope_type=plain):
        return type(layer).forward(layer, x, position_ids, **({"layer_type": layer_type} if layer_type else {}))


@contextmanager
def dynamic_rope_as_state(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """In the block the longest length is a tensor, which capture carries as it does any other."""
    with ExitStack() as stack:
        if "transformers.modeling_rope_utils" in sys.modules:
            layers = dict.fromkeys(layer for module in modules for layer in module.modules() if _dynamic_types(layer))
            for layer in layers:
                names = [_attribute(layer_type, _LONGEST) for layer_type in _dynamic_types(layer)]
                lengths = {name: torch.tensor(int(getattr(layer, name, getattr(layer, _LONGEST)))) for name in names}
                stack.enter_context(patch.dict(vars(layer), lengths, forward=partial(_forward, layer)))
        yield
