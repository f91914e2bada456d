"""This module tells how large a Hugging Face model is from its config and its files' sizes, before any download."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """A ModelSize counts a model's weights in elements. Where a count is uncertain, it is too low."""

    location: str
    weights: int
    """The weights of the part that every build of the model holds."""
    linear_weights: int
    """Those of them that are in linear layers."""
    largest_weight: int
    computed_weights: int
    """The weights that no file holds as they are, since they are decoded or merged."""
    download_bytes: int
    download_folder: Path


SizeCheck = Callable[[ModelSize], None]
"""A check raises InputError if the model is too large for the work that is to follow."""


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def always_used_part(skeleton: Any) -> nn.Module:
    """Return the part of a model that a build is sure to hold. One may leave out a decoder or a vision tower."""
    from transformers import PreTrainedModel

    part: nn.Module = skeleton
    if skeleton.config.is_encoder_decoder:
        part = skeleton.get_encoder()
    elif skeleton.config.sub_configs:
        models = (module for module in skeleton.modules() if isinstance(module, PreTrainedModel))
        part = max((model for model in models if not model.config.sub_configs), key=_count, default=skeleton)
    return part


def linear_weights(module: nn.Module) -> int:
    """Return the number of weights in a module's linear layers."""
    return sum(
        weight.numel() for weight in {layer.weight for layer in module.modules() if isinstance(layer, nn.Linear)}
    )
