"""Copies of weights that are known to be up to date, for `freeze=True`.

A tensor's version counter misses fused optimizers, `inference_mode` and `.data`. So memory carries a mark that any
write by torch removes, and where the mark is gone, or cannot be set, the bytes are compared.
"""

import ctypes
from weakref import WeakKeyDictionary

import torch

from opcarve.runtime.turns import Turns
from opcarve.torch_private.memory import is_marked, mark

_lock = Turns()
_copies: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
"""One for the process: a mark that one graph has set again must not hide a write from another."""

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def _same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """`torch.equal` is several times slower."""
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


def as_weight(copy: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The weight's values in a copy of its storage."""
    empty = torch.empty(0, dtype=weight.dtype)
    return empty.set_(copy.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
