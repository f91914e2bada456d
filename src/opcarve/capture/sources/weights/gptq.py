"""This module decodes GPTQ's checkpoints, as AutoGPTQ and GPTQModel write them.

`qweight` is [inputs, outputs], packed along the inputs. `qzeros` is [groups, outputs], packed along the outputs, and
`scales` has that shape too. `g_idx` gives the group of each input, which act-order shuffles.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from opcarve.capture.sources.weights.quantisation import (
    WORD_BITS,
    Quantisation,
    consecutive_groups,
    dequantise_groups,
    unpack,
)

_BITS = (2, 3, 4, 8)
_ZERO_POINT_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""How much less than each zero point a format stores."""


class Gptq(Quantisation):
    """Gptq decodes integers of 2, 3, 4 or 8 bits, with a scale and a zero point for each group of inputs."""

    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, location: str, settings: Mapping[str, Any]) -> None:
        super().__init__(location, settings)
        format_key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        stored_format = str(settings.get(format_key) or "gptq").lower()
        if stored_format not in _ZERO_POINT_OFFSETS:
            self.refuse(format_key, stored_format)
        self._zero_point_offset = _ZERO_POINT_OFFSETS[stored_format]
        if settings.get("bits") not in _BITS:
            self.refuse("bits", settings.get("bits"))
        for setting in ("is_marlin_format", "rotation", "adapter"):
            if settings.get(setting):
                self.refuse(setting, settings[setting])

    def weight_of(self, name: str, headers: Mapping[str, Tensor]) -> tuple[str, str] | None:
        prefix = name.removesuffix("qweight")
        return (f"{prefix}weight", prefix) if name.endswith(".qweight") else None

    def _group_of_channel(self, parts: Mapping[str, Tensor], channels: int) -> Tensor:
        if "g_idx" in parts or self.settings.get("desc_act"):
            return parts["g_idx"].long()
        return consecutive_groups(channels, self.settings.get("group_size", 128))

    def decode(self, parts: Mapping[str, Tensor], layer_name: str, layer: nn.Module | None) -> Tensor:
        bits = self.settings["bits"]
        if self.settings.get("dynamic"):  # It gives some layers other bits, which the width of their zero points shows.
            bits = parts["qzeros"].shape[1] * WORD_BITS // parts["scales"].shape[1]
            if bits not in _BITS:
                raise ValueError(f"its codes have {bits} bits")
        codes = unpack(parts["qweight"].T, bits)
        # The first format stores a zero point of 0 as the largest code, so the sum wraps round.
        zero_points = (unpack(parts["qzeros"], bits) + self._zero_point_offset) & (2**bits - 1)
        groups = self._group_of_channel(parts, codes.shape[1])
        return dequantise_groups(codes, zero_points.T, parts["scales"].T, groups, layer)
