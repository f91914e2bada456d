"""This module puts a mark on a tensor's memory that any write by torch removes."""

import torch


def mark(tensor: torch.Tensor) -> None:
    """Make the memory copy-on-write. With no second owner, a write only clears that flag, and copies nothing.

    Memory that torch did not allocate, or has lent to NumPy, can be written behind its back, and gets no mark.
    """
    storage = tensor.untyped_storage()
    if storage.resizable() and not storage.is_shared():
        torch._lazy_clone(tensor.detach())


def is_marked(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has been marked, and not written since."""
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]
