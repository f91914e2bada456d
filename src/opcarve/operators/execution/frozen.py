"""Copies of weights that are known to be up to date, for `freeze=True`.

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
"""One for the process: a mark that one graph has set again must not hide a write from another."""

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def _same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return len(first) == len(second) and _memcmp(first.data_ptr(), second.data_ptr(), len(first)) == 0


def current_copy(weight: torch.Tensor) -> torch.Tensor:
    """The bytes of the weight's storage. It is the same object for as long as they stay the same."""
    storage = weight.untyped_storage()
    with _lock:
        copy = _copies.get(storage)
        if copy is None or not is_marked(weight):
            now = torch.empty(0, dtype=torch.uint8).set_(storage)
            if copy is None or not _same_bytes(now, copy):
                copy = _copies[storage] = now.clone()
            mark(weight)
        return copy


class FrozenWeights:
    """Some parameters, by their place among a graph's arguments, with the values that they have now."""

    def __init__(self, parameters: Mapping[int, torch.Tensor]) -> None:
        self._parameters = parameters
        self._copies = {place: current_copy(each) for place, each in parameters.items()}
        self.stamp = [(id(self._copies[place]), each.storage_offset()) for place, each in parameters.items()]
        """Equal for equal values. The copies are held, so nothing else can take their ids."""

    def tensors(self) -> dict[int, torch.Tensor]:
        return {
            place: torch.empty(0, dtype=each.dtype).set_(
                self._copies[place].untyped_storage(), each.storage_offset(), each.shape, each.stride()
            )
            for place, each in self._parameters.items()
        }

    def replace(self, earlier: "FrozenWeights") -> bool:
        """Whether these are the same parameters with other values."""
        same = all(each is earlier._parameters.get(place) for place, each in self._parameters.items())
        return same and self.stamp != earlier.stamp
