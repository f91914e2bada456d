"""This module says what a method of quantisation must answer, and holds the arithmetic that several of them share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from opcarve.errors import InputError

UNQUANTISED_REMEDY = "give the unquantised model, with --precision int8 or int4"
WORD_BITS = 32


class Quantisation(ABC):
    """A Quantisation decodes the weights of one `quant_method`. It refuses settings with which it cannot."""

    parts: ClassVar[tuple[str, ...]]
    """How the names of the tensors that make up one weight end."""

    def __init__(self, location: str, settings: Mapping[str, Any]) -> None:
        self.location = location
        self.settings = settings
        self.unhonoured: dict[str, str] = {}
        """What else is quantised as the model runs, by the name of its setting. The weights are right without it."""
        if settings.get("kv_cache_scheme"):
            self.note_unhonoured("kv_cache_scheme", "the KV cache")

    def note_unhonoured(self, setting: str, subject: str) -> None:
        """Note that a setting has the model's own library quantise `subject` on every run."""
        self.unhonoured[setting] = f"the quantisation of {subject} ({setting} in quantization_config)"

    def refuse(self, setting: str, value: Any) -> NoReturn:
        """Refuse a setting without which the weights would be decoded wrongly."""
        raise InputError(
            f"{self.location} has {setting}={value!r:.60} in the quantization_config of its config.json, "
            f"which opcarve cannot decode for the method {self.settings['quant_method']!r}; {UNQUANTISED_REMEDY}"
        )

    @abstractmethod
    def weight_of(self, name: str, headers: Mapping[str, Tensor]) -> tuple[str, str] | None:
        """If a stored tensor holds codes, return its weight's name and how the names of that weight's parts begin."""

    @abstractmethod
    def decode(self, parts: Mapping[str, Tensor], layer_name: str, layer: nn.Module | None) -> Tensor:
        """Return a weight in float32, from those of its parts that are stored. `layer` is None if it is not known."""


def unpack(words: Tensor, bits: int) -> Tensor:
    """Return the unsigned codes that lie bit after bit along the last axis of int32 words, lowest bit first."""
    if words.dtype != torch.int32:
        raise ValueError(f"its codes are packed in {words.dtype}, not in torch.int32")
    if 8 % bits:  # A code may straddle two words.
        stream = torch.unflatten(unpack(words, 1), -1, (-1, bits))
        return stream.bitwise_left_shift(torch.arange(bits, dtype=torch.uint8)).sum(-1, dtype=torch.uint8)
    packed_bytes = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1, 1)
    codes: Tensor = (packed_bytes >> torch.arange(0, 8, bits, dtype=torch.uint8)) & (2**bits - 1)
    return codes.flatten(-2)


def consecutive_groups(channels: int, group_size: int) -> Tensor:
    """Return the group of each input channel, where neighbours share one. A `group_size` of -1 makes one group."""
    return torch.arange(channels) // (channels if group_size == -1 else group_size)


def dequantise_groups(
    codes: Tensor, zero_points: Tensor, scales: Tensor, group_of_channel: Tensor, layer: nn.Module | None
) -> Tensor:
    """Return a layer's weight from codes of [outputs, inputs], with zero points and scales of [outputs, groups]."""
    from transformers.pytorch_utils import Conv1D

    expected = (len(codes), int(group_of_channel.max()) + 1)
    if scales.shape != expected or zero_points.shape != expected or group_of_channel.shape != codes.shape[1:]:
        raise ValueError(
            f"its codes of {list(codes.shape)} need {list(expected)} scales and zero points, "
            f"and it has {list(scales.shape)} and {list(zero_points.shape)}"
        )
    weight = codes.float().sub_(zero_points.index_select(1, group_of_channel))
    weight.mul_(scales.index_select(1, group_of_channel))
    return weight.T if isinstance(layer, Conv1D) else weight  # That layer keeps its weight as [inputs, outputs].
