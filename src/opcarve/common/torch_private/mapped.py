"""This module defines a tensor whose elements stay in a file, so that a model need not fit in memory.

To torch and to the model's own code it is an ordinary tensor on the CPU. A view of it is another such tensor. Any other
operator gets the elements from a mapping of the file, widened from the type that they are stored in, and only for as
long as it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch

aten = torch.ops.aten

_CHUNK_ELEMENTS = 1 << 20
"""A product widens this many elements of a weight at a time, so that they are still in cache when it reads them."""


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@cache
def _is_composite(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


class _Elements:
    """The elements that a mapped tensor and its views share, as one flat tensor."""

    def __init__(self, open_stored: Callable[[], Tensor]) -> None:
        self.open = open_stored
        self.is_written = False

    def move_to_memory(self, dtype: torch.dtype) -> None:
        """Replace the file's elements by a copy, which may be written to."""
        if not self.is_written:
            copy = self.open().to(dtype, copy=True)
            self.open, self.is_written = lambda: copy, True


class MappedTensor(Tensor):
    """A MappedTensor has a shape, strides and a storage that identifies it, but no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _elements: _Elements

    @staticmethod
    def of(open_stored: Callable[[], Tensor], shape: torch.Size, dtype: torch.dtype) -> MappedTensor:
        """Return a tensor of `dtype`. `open_stored` maps its elements, row-major, in that type or a narrower one."""
        tensor: MappedTensor = Tensor._make_wrapper_subclass(
            MappedTensor, shape, dtype=dtype, device=torch.device("cpu")
        )
        tensor._elements = _Elements(lambda: open_stored().view(-1))
        return tensor

    def stored(self) -> Tensor:
        """Return the elements as they are stored. Their pages leave the process when the result does."""
        flat = self._elements.open()
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())

    def read(self) -> Tensor:
        """Return an ordinary tensor with the same values."""
        stored = self.stored()
        if stored.dtype == self.dtype:
            return stored
        distinct = tuple(slice(None) if stride else slice(1) for stride in self.stride())
        return stored[distinct].to(self.dtype).expand(self.shape)

    @property
    def is_written(self) -> bool:
        """Whether a write has moved the elements into memory."""
        return self._elements.is_written

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        """Take other values, as peft assigns them. torch would refuse an ordinary tensor, and ignore a mapped one."""
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise NotImplementedError("a weight that is mapped from its file cannot take another shape or dtype")
        is_alias = isinstance(values, MappedTensor) and values._elements is self._elements
        if not (is_alias and (values.stride(), values.storage_offset()) == (self.stride(), self.storage_offset())):
            self._elements = _Elements(self._elements.open)  # Earlier views keep the earlier values.
            self.data.copy_(values.detach())

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.read().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def _viewed(self, op: Any, args: Any, kwargs: Any) -> Any:
        def as_mapped(view: Tensor) -> Tensor:
            mapped = Tensor._make_subclass(MappedTensor, view)
            mapped._elements = self._elements
            return mapped

        with no_dispatch():
            views = op(*args, **kwargs)
            return as_mapped(views) if isinstance(views, Tensor) else list(map(as_mapped, views))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_composite(op):  # In inference mode these arrive whole, and some only claim to be views.
            return op._op_dk(_COMPOSITE, *args, **kwargs)
        if op.is_view and op is not aten.view.dtype:
            return args[0]._viewed(op, args, kwargs)
        if op in _SHORTCUTS and (result := _SHORTCUTS[op](*args, **kwargs)) is not None:
            return result
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], cls):
            raise NotImplementedError(f"{op} cannot change the shape of a weight that is mapped from its file")
        for position, argument in enumerate(op._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                for written in pytree.tree_leaves(value):
                    if isinstance(written, cls):
                        written._elements.move_to_memory(written.dtype)
        args, kwargs = pytree.tree_map_only(cls, cls.read, (args, kwargs))
        return op(*args, **kwargs)


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight.T` for matrices of float32, without gradients.

    torch's own product goes to MKL, which on AMD's cores has less than half the speed of oneDNN.
    """
    if not (torch.backends.mkldnn.is_available() and rows.numel() and weight.numel()):
        return rows @ weight.T
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows.detach(), weight.detach(), None, "none", [], "")
    return result


def multiply(left: Tensor, right: MappedTensor) -> Tensor:
    """Multiply rows of float32 by a mapped matrix, some of its stored rows at a time."""
    stored = right.stored()
    by_columns = stored.stride(0) < stored.stride(1)
    stored = stored.T if by_columns else stored
    # Many rows repay a trip to memory, and larger products run nearer the CPU's peak.
    count = max(1, _CHUNK_ELEMENTS * (4 if len(left) > 64 else 1) // stored.shape[1])
    widened = torch.empty(min(count, len(stored)), stored.shape[1], dtype=torch.float32)
    chunks = (widened[: len(chunk)].copy_(chunk) for chunk in stored.split(count))
    if by_columns:
        left = left.contiguous()
        return torch.cat([linear(left, chunk) for chunk in chunks], 1)
    total = left.new_zeros(len(left), right.shape[1])
    for part, chunk in zip(left.split(count, 1), chunks, strict=True):
        total += linear(part.contiguous(), chunk.T)
    return total


_multiplier: ContextVar[Callable[[Tensor, MappedTensor], Tensor]] = ContextVar("multiplier", default=multiply)


@contextmanager
def multiplying_with(function: Callable[[Tensor, MappedTensor], Tensor]) -> Iterator[None]:
    """Have this thread call `function` in place of `multiply`."""
    token = _multiplier.set(function)
    try:
        yield
    finally:
        _multiplier.reset(token)


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    if not isinstance(right, MappedTensor) or type(left) is not Tensor or left.shape[1] != len(right):
        return None
    return _multiplier.get()(left, right) if left.dtype == right.dtype == torch.float32 and right.numel() else None


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor | None:
    product = None if factors else _mm(left, right)
    return None if product is None else product.add_(bias)


def _bmm(left: Tensor, right: Tensor) -> Tensor | None:
    """Multiply by one matrix that `matmul` has broadcast over the batch."""
    is_broadcast = len(left) == len(right) > 0 and (len(right) == 1 or right.stride(0) == 0)
    product = _mm(left.flatten(0, 1), right[0]) if is_broadcast else None
    return None if product is None else product.view(*left.shape[:2], right.shape[2])


def _gathering(op: Any) -> Callable[..., Tensor | None]:
    """Return a shortcut that widens only the elements that an operator picks from its first argument."""

    def gather(table: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        return op(table.stored(), *args, **kwargs).to(table.dtype) if isinstance(table, MappedTensor) else None

    return gather


_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    **{op: _gathering(op) for op in (aten.embedding.default, aten.index.Tensor, aten.index_select.default)},
}
"""These operators need not widen a whole weight. A shortcut returns None for arguments that it does not suit."""
