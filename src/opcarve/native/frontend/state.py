"""The state of a build: every stored tensor that shares memory with one that any entry writes.

An entry that only reads such a tensor must not take it for a constant. Tensors that overlap, such as a cache and a
slice of it, are windows on one buffer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.layouts import is_dense_tensor
from opcarve.capture.graph.overlap import first_overlap
from opcarve.capture.graph.signature import changed_placeholders, weights
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import InputError
from opcarve.native.frontend.draws import new_generator
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.index import Index

Geometry = tuple[Any, ...]


@dataclass(frozen=True)
class Window:
    """Where a tensor lies in a buffer of the state."""

    buffer: Buffer
    shape: tuple[int, ...]
    start: int = 0
    strides: tuple[int, ...] | None = None
    """None if the tensor is the whole buffer. Otherwise the buffer is flat."""

    def _place(self, index: Sequence[Index]) -> Index:
        return self.start + sum(stride * each for stride, each in zip(self.strides or (), index, strict=True))

    def read(self) -> Buffer:
        if self.strides is None:
            return self.buffer
        return compute(self.shape, lambda *index: self.buffer[self._place(index)])

    def written(self, before: Buffer, value: Buffer) -> Buffer:
        """The buffer's next contents: `before`, with `value` in this window."""
        if self.strides is None:
            return value
        draft = pinned_copy(before)
        update(draft, self.shape, lambda *index: ((self._place(index),), value[index]))
        return draft


def _geometry(tensor: torch.Tensor) -> Geometry:
    """The same for two tensors that are the same elements of the same memory. An empty one has no memory."""
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def _fits_the_ir(value: Any) -> bool:
    return is_dense_tensor(value) and value.is_cpu and value.dtype in dtypes.C_TYPES


def _overlapping(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The tensors in groups, such that no element is in two groups."""
    groups: list[list[torch.Tensor]] = []
    for tensor in tensors:
        joined, rest = [tensor], []
        for group in groups:
            if any(first_overlap({"new": tensor, "old": other}, ["new"]) for other in group):
                joined += group
            else:
                rest.append(group)
        groups = [*rest, joined]
    return groups


def _windows(tensors: list[torch.Tensor]) -> list[Window]:
    first, *others = tensors
    if not others:
        return [Window(Buffer(tuple(first.shape), first.dtype, "state", data=first.detach), tuple(first.shape))]
    if other := next((each.dtype for each in others if each.dtype != first.dtype), None):
        raise InputError(f"a buffer that an entry writes is held as {first.dtype} and as {other}; keep one of the two")
    offsets = [int(each.storage_offset()) for each in tensors]
    spans = [1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)) for t in tensors]
    start, end = min(offsets), max(offset + span for offset, span in zip(offsets, spans, strict=True))
    buffer = Buffer(
        (end - start,), first.dtype, "state", data=first.detach().as_strided((end - start,), (1,), start).detach
    )
    return [
        Window(buffer, tuple(each.shape), offset - start, each.stride())
        for each, offset in zip(tensors, offsets, strict=True)
    ]


class State:
    def __init__(self, programs: Iterable[ExportedProgram]) -> None:
        used: list[torch.Tensor] = []
        written: list[torch.Tensor] = []
        for program in programs:
            changed = changed_placeholders(program)
            stored = {node: value for node, value in weights(program).items() if _fits_the_ir(value)}
            used += [value for node, value in stored.items() if node.users or node in changed]
            written += [value for node, value in stored.items() if node in changed]
        storages: dict[object, dict[Geometry, torch.Tensor]] = {storage_of(tensor): {} for tensor in written}
        for tensor in used:
            if storage_of(tensor) in storages:
                storages[storage_of(tensor)][_geometry(tensor)] = tensor
        changing = set(map(_geometry, written))
        self.generator = new_generator()
        """For the entries that draw random numbers."""
        self._windows: dict[Geometry, Window] = {}
        for group in (group for tensors in storages.values() for group in _overlapping(tensors.values())):
            if not changing.isdisjoint(geometries := list(map(_geometry, group))):
                self._windows |= zip(geometries, _windows(group), strict=True)

    def window_of(self, value: Any) -> Window | None:
        """None for what never changes."""
        return self._windows.get(_geometry(value)) if _fits_the_ir(value) else None
