"""This module decodes the checkpoints of llm-compressor, by calling their own library, compressed-tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opcarve.capture.sources.weights.quantisation import WORD_BITS, Quantisation

_KNOWN_SETTINGS = (
    "config_groups",
    "dequantize",
    "format",
    "global_compression_ratio",
    "ignore",
    "kv_cache_scheme",
    "quant_method",
    "quantization_status",
    "run_compressed",
    "sparsity_config",
    "transform_config",
    "use_optimized_inference",
    "version",
)
_FUSED_LOCATIONS = ("weight_input", "weight_output")
"""A transform at these places is already in the stored weights. At any other it is applied on every run."""


def _is_wide_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


class CompressedTensors(Quantisation):
    """CompressedTensors decodes every format that the library does, and also groups in act-order."""

    parts = (
        "weight",
        "weight_packed",
        "weight_shape",
        "weight_scale",
        "weight_global_scale",
        "weight_zero_point",
        "weight_g_idx",
    )

    def __init__(self, location: str, settings: Mapping[str, Any]) -> None:
        super().__init__(location, settings)
        for setting, value in settings.items():
            if value and setting not in _KNOWN_SETTINGS:
                self.refuse(setting, value)
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            self.refuse("sparsity_config", sparsity)
        for transform in (settings.get("transform_config") or {}).get("config_groups", {}).values():
            if any(use["location"] not in _FUSED_LOCATIONS for use in transform["apply"]):
                self.refuse("transform_config", transform)
        schemes = [self._read_scheme(name, group) for name, group in (settings.get("config_groups") or {}).items()]
        self._schemes = [scheme for scheme in schemes if scheme.weights]

    def _read_scheme(self, name: str, group: Any) -> Any:
        """Return the library's record of one of the `config_groups`, and note what it does besides to weights."""
        from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

        stated = preset_name_to_scheme(name, group).model_dump() if isinstance(group, list) else dict(group)
        if weights := stated.get("weights"):
            if weights.get("dynamic"):
                self.refuse("dynamic", weights["dynamic"])
            # The library no longer takes every value of this, and `weight_g_idx` holds all that it changes.
            stated["weights"] = {key: value for key, value in weights.items() if key != "actorder"}
        for setting in ("input_activations", "output_activations"):
            if stated.pop(setting, None):
                self.note_unhonoured(setting, "activations")
        return QuantizationScheme.model_validate(stated)

    def weight_of(self, name: str, headers: Mapping[str, Tensor]) -> tuple[str, str] | None:
        prefix = name.rpartition(".")[0] + "."
        has_scale = name.endswith(".weight") and f"{name}_scale" in headers
        return (f"{prefix}weight", prefix) if has_scale or name.endswith(".weight_packed") else None

    def _scheme_of(self, layer_name: str, layer: nn.Module | None) -> Any:
        from compressed_tensors.utils import match_targets

        if len(self._schemes) == 1:
            return self._schemes[0]
        by_target = {target: scheme for scheme in self._schemes for target in scheme.targets}
        # A layer that transformers renames or fuses as it loads, such as an expert, was a Linear when it was saved.
        targets = match_targets(layer_name, nn.Linear(1, 1, device="meta") if layer is None else layer, by_target)
        if not targets:
            raise ValueError("none of the config_groups has it among its targets")
        return by_target[targets[0]]

    def _format_of(self, scheme: Any, is_packed: bool) -> str:
        from compressed_tensors.compressors.format import infer_module_format

        stated = scheme.format or self.settings.get("format")
        if stated not in (None, "dense", "mixed-precision"):
            return str(stated)
        return str(infer_module_format(nn.Linear, scheme).value) if is_packed else "naive-quantized"

    def decode(self, parts: Mapping[str, Tensor], layer_name: str, layer: nn.Module | None) -> Tensor:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import fake_quantize

        scheme = self._scheme_of(layer_name, layer)
        # The library computes in the dtype of the scales, and would round each product to bfloat16.
        state = {name: part.float() if _is_wide_float(part) else part for name, part in parts.items()}
        if scheme.weights.symmetric:
            state.pop("weight_zero_point", None)
        elif "weight_zero_point" not in state:
            raise KeyError("weight_zero_point")
        groups = state.pop("weight_g_idx", None)
        if groups is not None and groups.min() >= 0:  # It holds -1 where the channels were never reordered.
            scheme = _with_a_group_for_each_channel(scheme, state, groups.long())
        if "weight" in state and _is_wide_float(state["weight"]):  # It was saved before it was rounded.
            scale, zero_point = state["weight_scale"].float(), state.get("weight_zero_point")
            weight = fake_quantize(state["weight"], scale, zero_point, scheme.weights, state.get("weight_global_scale"))
        else:
            stored_format = self._format_of(scheme, is_packed="weight_packed" in state)
            if stored_format == "pack-quantized":
                _check_packing(state, scheme.weights.num_bits)
            weight = BaseCompressor.get_value_from_registry(stored_format).decompress(state, scheme)["weight"]
        decoded: Tensor = weight.to(torch.float32)
        return decoded


def _with_a_group_for_each_channel(scheme: Any, state: dict[str, Tensor], groups: Tensor) -> Any:
    """Give every input channel its group's scale and zero point in `state`, and return the scheme that reads that."""
    for name in state.keys() & {"weight_scale", "weight_zero_point"}:
        state[name] = state[name].index_select(1, groups)
    return scheme.model_copy(update={"weights": scheme.weights.model_copy(update={"group_size": 1})})


def _check_packing(state: Mapping[str, Tensor], bits: int) -> None:
    """Refuse codes of another width than the config states, which the library would misread in silence."""
    channels, words = int(state["weight_shape"][-1]), state["weight_packed"].shape[-1]
    if words != math.ceil(channels * bits / WORD_BITS):
        raise ValueError(f"{words} words are not {channels} codes of {bits} bits")
