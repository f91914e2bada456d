"""This module finds a config's method of quantisation, and the class that decodes it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from opcarve.capture.sources.weights.awq import Awq
from opcarve.capture.sources.weights.compressed import CompressedTensors
from opcarve.capture.sources.weights.fp8 import Fp8
from opcarve.capture.sources.weights.gptq import Gptq
from opcarve.capture.sources.weights.quantisation import Quantisation

_METHODS: dict[str, Callable[[str, Mapping[str, Any]], Quantisation]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp8": Fp8,
}
_KEYS = ("quantization_config", "compression_config")
"""Early releases of compressed-tensors wrote the second."""


def _holders(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config(decoder=True)


def stated_quantisation(config: Any) -> dict[str, Any]:
    """Return the quantisation settings of a model or of its decoder, which are empty if it has none."""
    stated = (getattr(holder, key, None) for key in _KEYS for holder in _holders(config))
    return dict(next(filter(None, stated), {}))


def remove_quantisation(config: Any) -> None:
    """Make a config that of the model with decoded weights."""
    for holder in _holders(config):
        for key in _KEYS:
            vars(holder).pop(key, None)


def method_of(settings: Mapping[str, Any]) -> str:
    """Return the name of the method that some settings state."""
    return str(settings.get("quant_method") or "unnamed")


def decoder_for(location: str, settings: Mapping[str, Any]) -> Quantisation | None:
    """Return what decodes the weights, or None if the settings name no method that this package reads."""
    method = _METHODS.get(method_of(settings).lower())
    return method(location, settings) if method else None


def is_known_to_transformers(settings: Mapping[str, Any]) -> bool:
    """Return whether transformers has a loader for the method. It passes over any other in silence."""
    from transformers.quantizers import AutoHfQuantizer

    with suppress(ValueError, TypeError):  # It raises where no method is named.
        return bool(AutoHfQuantizer.supports_quant_method(settings))
    return False
