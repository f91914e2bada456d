"""Tells the known tensors that training changes from those that belong to the architecture.

The compiler looks at a constant's values to store it small: it folds a uniform one into the code, and keeps one copy
of equal ones. A learned tensor must get no such treatment, or its library would not fit the next training's weights. A
new model's biases are all zero and its layers may be copies, and neither lasts. So a learned tensor has a *lineage*,
which says how it follows from the model's parameters, and only what holds for any values of those is relied on.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import storage_of
from opcarve.native.ir.dtypes import bytes_of

T = TypeVar("T")
Draw = Callable[..., torch.Tensor]
"""A function such as `torch.rand`."""


@dataclass(frozen=True)
class _Layout:
    """A _Layout says where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conjugated: bool
    is_negated: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> _Layout:
        strides = tuple(0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        offset = int(tensor.storage_offset())
        return _Layout(tensor.dtype, tuple(tensor.shape), strides, offset, tensor.is_conj(), tensor.is_neg())

    def before_copy(self, copy: _Layout, original: _Layout) -> _Layout | None:
        """Return where this view of a copy lies in the original, if it is the whole with its axes in any order."""
        axes = list(zip(self.shape, self.strides, strict=True))
        copied = {
            (size, stride): axis for axis, (size, stride) in enumerate(zip(copy.shape, copy.strides, strict=True))
        }
        is_same_but_for_axes = replace(self, shape=copy.shape, strides=copy.strides) == copy
        if not is_same_but_for_axes or set(axes) - {(1, 0)} != copied.keys() - {(1, 0)}:
            return None
        strides = tuple(original.strides[copied[size, stride]] if stride else 0 for size, stride in axes)
        return replace(original, shape=self.shape, strides=strides)

    def within(self, storage: torch.Tensor) -> torch.Tensor:
        """Return the tensor that has this layout in a flat tensor of bytes."""
        return storage.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True, kw_only=True)
class _Fold:
    """A _Fold is the call that filled a storage."""

    function: Callable[..., Any]
    arguments: Any
    """Its positional and its named arguments, with a Lineage in place of each learned tensor."""
    position: int
    """Which of the leaves of its result this is."""
    layout: _Layout
    storage_bytes: int


@dataclass(frozen=True)
class Lineage:
    """A Lineage identifies a learned tensor. Two tensors with equal lineages are equal after any training."""

    storage: str
    """The number of one of the model's own storages, or a digest of the call that filled this one."""
    layout: _Layout
    fold: _Fold | None = field(compare=False, repr=False)
    """None for a view of one of the model's own tensors."""

    def recomputed(self, draw: Draw, generator: torch.Generator, done: dict[Lineage, torch.Tensor]) -> torch.Tensor:
        """Return what the tensor would be if the model's own were random."""
        if self in done:
            return done[self]
        if (fold := self.fold) is None:
            shape, strides = self.layout.shape, self.layout.strides
            distinct = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
            done[self] = draw(distinct, dtype=self.layout.dtype, generator=generator).expand(shape)
            return done[self]
        args, kwargs = pytree.tree_map_only(
            Lineage, lambda argument: argument.recomputed(draw, generator, done), fold.arguments
        )
        storage = torch.zeros(fold.storage_bytes, dtype=torch.uint8)
        fold.layout.within(storage).copy_(pytree.tree_leaves(fold.function(*args, **kwargs))[fold.position])
        done[self] = self.layout.within(storage)
        return done[self]


def _described(argument: Any) -> str:
    """Return a text that is equal only for equal arguments of a fold."""
    if storage_of(argument) is None or not argument.is_cpu:
        return repr(argument)
    return f"{argument.dtype} {argument.shape} {hashlib.sha256(bytes_of(argument).data).hexdigest()}"


class Lineages:
    """Lineages knows the learned tensors of one build. It goes by their storages, so a view needs no record."""

    def __init__(self) -> None:
        self._storages: dict[object, tuple[str, _Fold | None]] = {}

    def add(self, tensor: torch.Tensor, copy_of: torch.Tensor | None = None) -> None:
        """Note that one of the model's own tensors is learned, and perhaps the same as an earlier one."""
        new = str(len(self._storages)), None
        self._storages.setdefault(storage_of(tensor), new if copy_of is None else self._storages[storage_of(copy_of)])

    def of(self, value: Any) -> Lineage | None:
        """Return a tensor's lineage, or None if it is not learned."""
        if (found := self._storages.get(storage_of(value))) is None:
            return None
        storage, fold = found
        layout = _Layout.of(value)
        if fold and fold.function is torch.ops.aten.clone.default:  # As in a head tied by `weight.T.contiguous()`.
            (original,), _ = fold.arguments
            if earlier_layout := layout.before_copy(fold.layout, original.layout):
                return Lineage(original.storage, earlier_layout, original.fold)
        return Lineage(storage, layout, fold)

    def fold(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call a pure function on known tensors. If any of them is learned, so are the tensors that it returns."""
        result = function(*args, **kwargs)
        leaves = pytree.tree_leaves((args, kwargs))
        given = set(map(storage_of, leaves))
        results = enumerate(pytree.tree_leaves(result))
        new = {position: leaf for position, leaf in results if storage_of(leaf) not in {None, *given}}
        if new and any(map(self.of, leaves)):
            arguments = pytree.tree_map(lambda leaf: self.of(leaf) or leaf, (args, kwargs))
            call = repr((function, pytree.tree_map(_described, arguments)))
            for position, tensor in new.items():
                fold = _Fold(
                    function=function,
                    arguments=arguments,
                    position=position,
                    layout=_Layout.of(tensor),
                    storage_bytes=tensor.untyped_storage().nbytes(),
                )
                self._storages[storage_of(tensor)] = hashlib.sha256(f"{call}{position}".encode()).hexdigest(), fold
        return result
