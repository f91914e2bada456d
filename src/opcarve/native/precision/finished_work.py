"""Keeps what calibration has finished in the cache, for a build that is interrupted or run with another option."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from opcarve.capture.eager.layouts import distinct_elements, is_dense_tensor
from opcarve.capture.graph.signature import weights as stored_tensors
from opcarve.common import cache
from opcarve.common.array_cache import ArrayCache
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir.dtypes import bytes_of
from opcarve.native.ir.weights import PART_ELEMENTS, Weights
from opcarve.reference.samples import Sample

MIN_ELEMENTS = 1 << 24
"""A model with fewer weights is calibrated too quickly to be worth the disk."""

Tensors = dict[str, torch.Tensor]


def _digest(value: Any) -> str:
    if not torch.is_tensor(value):
        return repr(value)
    stored = value.detach().stored() if isinstance(value, MappedTensor) else value.detach()  # type: ignore[attr-defined]
    distinct, hasher = stored[distinct_elements(stored.stride())], hashlib.sha256()
    for part in torch.split(distinct.reshape(-1), PART_ELEMENTS):
        hasher.update(bytes_of(part).data)
    return f"{stored.dtype} {stored.shape} {distinct.shape} {hasher.hexdigest()}"


class FinishedWork:
    """FinishedWork finds results again by all that they follow from: the graphs, their tensors and the samples."""

    def __init__(self, graphs: Mapping[str, Lowered], weights: Weights, samples: Sequence[Sample]) -> None:
        self._programs = [lowered.decomposed for lowered in graphs.values()]
        self._stored = [value for program in self._programs for value in stored_tensors(program).values()]
        examples = [lowered.captured.inputs for lowered in graphs.values()]
        self._inputs = [
            value for inputs in (*examples, *(sample.inputs for sample in samples)) for value in inputs.values()
        ]
        self._entries = [*graphs, *(sample.entry for sample in samples)]
        is_large = sum(weight.tensor.numel() for weight in weights) >= MIN_ELEMENTS
        are_readable = all(is_dense_tensor(value) for value in (*self._stored, *self._inputs) if torch.is_tensor(value))
        self._cache = ArrayCache() if is_large and are_readable else None

    @cached_property
    def _model_key(self) -> str:
        modules = (module for program in self._programs for module in program.graph_module.modules())
        code = [getattr(module, "code", "") for module in modules]
        values = [*self._stored, *self._inputs]
        digests = {key: _digest(value) for key, value in {id(value): value for value in values}.items()}
        contents = [digests[id(value)] for value in values]
        return cache.digest(cache.source_digest(), cache.versions("torch"), self._entries, code, contents)

    def _key(self, subject: Sequence[Any]) -> str:
        return cache.digest(self._model_key, list(map(_digest, subject)))

    def get(self, *subject: Any) -> Tensors | None:
        """Return what an earlier build stored for a subject, which is told by names, numbers and tensors."""
        arrays = self._cache.get(self._key(subject)) if self._cache else None
        return None if arrays is None else {name: torch.from_numpy(array) for name, array in arrays.items()}

    def put(self, tensors: Tensors, *subject: Any) -> None:
        if self._cache:
            self._cache.put(self._key(subject), {name: tensor.numpy() for name, tensor in tensors.items()})

    def get_or_compute(self, compute: Callable[[], Tensors], *subject: Any) -> Tensors:
        if (tensors := self.get(*subject)) is None:
            tensors = compute()
            self.put(tensors, *subject)
        return tensors

    def trim(self) -> None:
        """Bring the cache back within its bound. Until then it keeps all of this build's work, however large."""
        if self._cache:
            self._cache.trim()
