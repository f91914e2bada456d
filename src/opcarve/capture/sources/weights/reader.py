"""This module gives a checkpoint's weights by name. Each is read from the mapped files and decoded when asked for."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from opcarve.capture.sources.weights.offload import DiskOffload, is_large_matrix
from opcarve.capture.sources.weights.quantisation import UNQUANTISED_REMEDY, Quantisation
from opcarve.capture.sources.weights.shards import Shards
from opcarve.errors import InputError, cause_of

_MAPPED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PACKED_CODES = ("qweight", "weight_packed")
_WEIGHT_SCALES = ("scales", "qzeros", "g_idx", "weight_scale", "weight_scale_inv")
_ACTIVATION_SCALES = frozenset(
    f"{subject}_{kind}"
    for subject in ("input", "output", "activation", "q", "k", "v", "kv")
    for kind in ("scale", "global_scale", "scale_ub", "zero_point")
)


def _holds_codes(name: str, header: Tensor) -> bool:
    last = name.rpartition(".")[2]
    if header.is_floating_point():
        return header.element_size() == 1
    return last in _PACKED_CODES or (last == "weight" and header.ndim > 1)


def refuse_codes(shards: Shards) -> None:
    """Refuse a checkpoint that is to be read as floats and holds codes, which transformers would take for weights."""
    for name, header in shards.headers.items():
        if _holds_codes(name, header):
            raise InputError(
                f"{name} in {shards.paths[name].name} of {shards.location} holds codes in {header.dtype}, and "
                f"config.json does not say how to decode them; restore its quantization_config, or {UNQUANTISED_REMEDY}"
            )


class CheckpointWeights(Mapping[str, Tensor]):
    """CheckpointWeights maps the names that an unquantised checkpoint would have to tensors.

    Floats come as float32. Nothing is kept: each access reads its tensor again, into memory that the caller owns.
    With an `offload`, a large matrix stays in its file instead, or once it is decoded goes to a temporary one.
    """

    def __init__(
        self, shards: Shards, quantisation: Quantisation | None, skeleton: nn.Module, offload: DiskOffload | None = None
    ) -> None:
        """`skeleton` is the model, which may be on the meta device. Only the classes of its layers are read."""
        self._shards = shards
        self._quantisation = quantisation
        self._offload = offload
        self._base_prefix = f"{getattr(skeleton, 'base_model_prefix', '')}."
        self._layers = {self._bare(name): layer for name, layer in skeleton.named_modules(remove_duplicate=False)}
        self._part_prefixes: dict[str, str] = {}
        """For each quantised weight, how the names of its stored parts begin."""
        if quantisation is None:
            refuse_codes(shards)
            self._names = dict.fromkeys(shards)
            return
        self._part_prefixes = dict(filter(None, (quantisation.weight_of(name, shards.headers) for name in shards)))
        parts = {prefix + part for prefix in self._part_prefixes.values() for part in quantisation.parts}
        others = [name for name in shards if name not in parts and self._is_weight(name)]
        self._names = dict.fromkeys(sorted([*self._part_prefixes, *others]))

    def _bare(self, name: str) -> str:
        """Drop the name of the base model, which a checkpoint has or not as it was saved with a head or without."""
        return name.removeprefix(self._base_prefix)

    def _is_weight(self, name: str) -> bool:
        """Return whether a tensor that is part of no quantised weight is a weight itself. Refuse a stray part."""
        layer_name, _, last = name.rpartition(".")
        has_place = getattr(self._layers.get(self._bare(layer_name)), last, None) is not None
        if last in _ACTIVATION_SCALES and not has_place:
            return False
        if _holds_codes(name, self._shards.headers[name]) or (last in _WEIGHT_SCALES and not has_place):
            raise InputError(
                f"opcarve cannot apply {name} in {self._shards.paths[name].name} of {self._shards.location}, which "
                f"is part of no weight that its quantization_config describes; {UNQUANTISED_REMEDY}"
            )
        if last == "bias" and f"{layer_name}.weight" in self._part_prefixes and self._bare(layer_name) in self._layers:
            return has_place or bool(self._shards[name].any())  # AutoGPTQ gives zeros to a layer that has no bias.
        return True

    def _decode(self, name: str, quantisation: Quantisation) -> Tensor:
        prefix, layer_name = self._part_prefixes[name], name.rpartition(".")[0]
        parts = {part: self._shards[prefix + part] for part in quantisation.parts if prefix + part in self._shards}
        try:
            return quantisation.decode(parts, layer_name, self._layers.get(self._bare(layer_name))).contiguous()
        except MemoryError:
            raise
        except Exception as error:  # Parts that do not fit one another fail in many ways.
            is_absent = isinstance(error, KeyError) and error.args[0] in quantisation.parts
            cause = f"the checkpoint lacks {prefix}{error.args[0]}" if is_absent else cause_of(error)
            file = self._shards.paths[prefix + next(iter(parts))].name
            raise InputError(
                f"cannot decode {name} in {file} of {self._shards.location}: {cause}; "
                f"correct the quantization_config in its config.json, or {UNQUANTISED_REMEDY}"
            ) from error

    def _read(self, name: str) -> Tensor:
        if self._quantisation and name in self._part_prefixes:
            return self._decode(name, self._quantisation)
        header = self._shards.headers[name]
        if self._offload and is_large_matrix(header) and header.dtype in _MAPPED_DTYPES:
            return self._shards.mapped(name)
        stored = self._shards[name]
        return stored.to(torch.float32 if stored.is_floating_point() else stored.dtype, copy=True)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._offload.spill(self._read(name)) if self._offload else self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
