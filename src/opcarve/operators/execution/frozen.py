"""Keeps copies of weights that are known to be up to date, for `freeze=True`.

A tensor's version counter misses fused optimizers, `inference_mode` and `.data`. So memory carries a mark that any
write by torch removes, and where the mark is gone, or cannot be set, the bytes are compared.
"""

import ctypes
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch

from opcarve.common.torch_private.memory import is_marked, mark
from opcarve.runtime.locks import ForkSafeLock

_lock = ForkSafeLock()
_copies: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
"""The whole process shares these, since a mark that one graph has set again must not hide a write from another."""

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def _same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return len(first) == len(second) and _memcmp(first.data_ptr(), second.data_ptr(), len(first)) == 0


def current_copy(weight: torch.Tensor) -> torch.Tensor:
    """Return a copy of the bytes of the weight's storage. It is the same object for as long as they stay the same."""
    storage = weight.untyped_storage()
    with _lock:
        copy = _copies.get(storage)
        if copy is None or not is_marked(weight):
            present_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
            if copy is None or not _same_bytes(present_bytes, copy):
                copy = _copies[storage] = present_bytes.clone()
            mark(weight)
        return copy


class FrozenWeights:
    """This holds the present values of some parameters, by their index among a graph's arguments."""

    def __init__(self, parameters: Mapping[int, torch.Tensor]) -> None:
        self._parameters = parameters
        self._copies = {index: current_copy(parameter) for index, parameter in parameters.items()}
        self.identity = [
            (id(self._copies[index]), parameter.storage_offset()) for index, parameter in parameters.items()
        ]
        """It is equal for equal values. The copies are held, so nothing else can take their ids."""

    def tensors(self) -> dict[int, torch.Tensor]:
        """Return each parameter as a view of its copy."""
        return {
            index: torch.empty(0, dtype=parameter.dtype).set_(
                self._copies[index].untyped_storage(), parameter.storage_offset(), parameter.shape, parameter.stride()
            )
            for index, parameter in self._parameters.items()
        }

    def supersede(self, earlier: "FrozenWeights") -> bool:
        """Return whether these are the same parameters as the earlier ones, with other values."""
        are_same = all(parameter is earlier._parameters.get(index) for index, parameter in self._parameters.items())
        return are_same and self.identity != earlier.identity
