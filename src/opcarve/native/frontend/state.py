"""The state of a build: every stored tensor that shares memory with one that any entry writes.

An entry that only reads such a tensor must not take it for a constant. Tensors that overlap, such as a KV cache and a
slice of it, are views of one buffer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.layouts import is_dense_tensor
from opcarve.capture.graph.overlap import first_overlap
from opcarve.capture.graph.signature import changed_placeholders, weights
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import InputError
from opcarve.native.frontend.draws import new_generator
from opcarve.native.frontend.learned import find_lineages
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.index import Index

Geometry = tuple[Any, ...]


@dataclass(frozen=True)
class StateView:
    """Where one of the model's tensors lies in a buffer of the state."""

    buffer: Buffer
    shape: tuple[int, ...]
    start: int = 0
    strides: tuple[int, ...] | None = None
    """None if the tensor is the whole buffer. Otherwise the buffer is flat."""

    def _offset(self, index: Sequence[Index]) -> Index:
        return self.start + sum(stride * position for stride, position in zip(self.strides or (), index, strict=True))

    def read(self) -> Buffer:
        if self.strides is None:
            return self.buffer
        return compute(self.shape, lambda *index: self.buffer[self._offset(index)])

    def written(self, before: Buffer, value: Buffer) -> Buffer:
        """Return the buffer's next contents: `before`, with `value` in this view's place."""
        if self.strides is None:
            return value
        after = pinned_copy(before)
        update(after, self.shape, lambda *index: ((self._offset(index),), value[index]))
        return after


def _geometry(tensor: torch.Tensor) -> Geometry:
    """Return a key that two tensors share if they are the same elements of the same memory."""
    has_memory = tensor.numel() and not isinstance(tensor, MappedTensor)
    address = tensor.data_ptr() if has_memory else id(tensor)
    return address, tensor.dtype, tensor.shape, tensor.stride()


def _fits_the_ir(value: Any) -> bool:
    return is_dense_tensor(value) and value.is_cpu and value.dtype in dtypes.C_TYPES


def _overlapping_groups(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Split tensors into the smallest groups such that no element of memory is in two groups."""
    groups: list[list[torch.Tensor]] = []
    for tensor in tensors:
        merged = [tensor]
        untouched = []
        for group in groups:
            if any(first_overlap({"new": tensor, "old": member}, ["new"]) for member in group):
                merged += group
            else:
                untouched.append(group)
        groups = [*untouched, merged]
    return groups


def _end_offset(tensor: torch.Tensor) -> int:
    """Return the offset in a tensor's storage that follows its last element."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + span


def _views_of_one_buffer(tensors: list[torch.Tensor]) -> list[StateView]:
    """Make one buffer of the state for a group of overlapping tensors, and return each one's view of it."""
    first, *others = tensors
    if not others:
        return [StateView(Buffer(tuple(first.shape), first.dtype, "state", data=first.detach), tuple(first.shape))]
    for other in others:
        if other.dtype != first.dtype:
            raise InputError(
                f"a buffer that an entry writes is held as {first.dtype} and as {other.dtype}; keep one of the two"
            )
    start = min(int(tensor.storage_offset()) for tensor in tensors)
    length = max(map(_end_offset, tensors)) - start
    memory = first.detach().as_strided((length,), (1,), start)
    buffer = Buffer((length,), first.dtype, "state", data=memory.detach)
    return [
        StateView(buffer, tuple(tensor.shape), int(tensor.storage_offset()) - start, tensor.stride())
        for tensor in tensors
    ]


def _used_and_written(programs: Iterable[ExportedProgram]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return the stored tensors that the programs read or write, and those that they write."""
    used: list[torch.Tensor] = []
    written: list[torch.Tensor] = []
    for program in programs:
        changed = changed_placeholders(program)
        stored = {node: value for node, value in weights(program).items() if _fits_the_ir(value)}
        used += [tensor for node, tensor in stored.items() if node.users or node in changed]
        written += [tensor for node, tensor in stored.items() if node in changed]
    return used, written


class State:
    """The buffers that persist from run to run, which all the decomposed programs of a build share."""

    def __init__(self, programs: Iterable[ExportedProgram]) -> None:
        programs = list(programs)
        self.lineages = find_lineages(programs)
        """The learned tensors, which the programs share too."""
        self.generator = new_generator()
        """The random number generator, for the entries that draw from it."""
        self._views: dict[Geometry, StateView] = {}

        used, written = _used_and_written(programs)
        by_storage: dict[object, dict[Geometry, torch.Tensor]] = {storage_of(tensor): {} for tensor in written}
        for tensor in used:
            if storage_of(tensor) in by_storage:
                by_storage[storage_of(tensor)][_geometry(tensor)] = tensor
        written_geometries = set(map(_geometry, written))
        for tensors in by_storage.values():
            for group in _overlapping_groups(tensors.values()):
                geometries = list(map(_geometry, group))
                if not written_geometries.isdisjoint(geometries):
                    self._views |= zip(geometries, _views_of_one_buffer(group), strict=True)

    def view_of(self, value: Any) -> StateView | None:
        """Return where a stored tensor lies in the state, or None if it never changes."""
        return self._views.get(_geometry(value)) if _fits_the_ir(value) else None
