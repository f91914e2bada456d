"""This module decodes AWQ's checkpoints, as AutoAWQ writes them.

In the version `gemm`, `qweight` is [inputs, outputs] and `qzeros` is [groups, outputs]. Both are packed along the
outputs, with a word's even outputs in its low half. In `gemv` they are transposed and packed in plain order, and the
groups are padded.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opcarve.capture.sources.weights.quantisation import Quantisation, consecutive_groups, dequantise_groups, unpack

_BITS = 4


def _unpack_interleaved(words: Tensor) -> Tensor:
    return torch.unflatten(unpack(words, _BITS), -1, (-1, 2, 4)).transpose(-1, -2).flatten(-3)


class Awq(Quantisation):
    """Awq decodes integers of 4 bits, with a scale and a zero point for each group of inputs."""

    parts = ("qweight", "qzeros", "scales")

    def __init__(self, location: str, settings: Mapping[str, Any]) -> None:
        super().__init__(location, settings)
        version_key = next((key for key in ("version", "checkpoint_format") if settings.get(key)), "format")
        self._version = str(settings.get(version_key) or "gemm").lower()
        if self._version not in ("gemm", "gemv"):
            self.refuse(version_key, self._version)
        if settings.get("backend") == "llm-awq":
            self.refuse("backend", settings["backend"])
        if settings.get("bits", _BITS) != _BITS:
            self.refuse("bits", settings["bits"])
        for setting in ("rotation", "adapter"):
            if settings.get(setting):
                self.refuse(setting, settings[setting])

    def weight_of(self, name: str, headers: Mapping[str, Tensor]) -> tuple[str, str] | None:
        prefix = name.removesuffix("qweight")
        return (f"{prefix}weight", prefix) if name.endswith(".qweight") else None

    def decode(self, parts: Mapping[str, Tensor], layer_name: str, layer: nn.Module | None) -> Tensor:
        is_gemm = self._version == "gemm"
        codes = _unpack_interleaved(parts["qweight"]).T if is_gemm else unpack(parts["qweight"], _BITS)
        groups = consecutive_groups(codes.shape[1], self.settings.get("group_size", 128))
        if is_gemm:
            zero_points, scales = _unpack_interleaved(parts["qzeros"]).T, parts["scales"].T
        else:
            count = int(groups[-1]) + 1
            zero_points, scales = unpack(parts["qzeros"], _BITS)[:, :count], parts["scales"][:, :count]
        return dequantise_groups(codes, zero_points, scales, groups, layer)
