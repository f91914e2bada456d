"""The state of a build: every stored tensor that shares memory with one that any entry writes.

An entry that only reads such a tensor must not take it for a constant. Tensors that overlap, such as a cache and a
slice of it, are windows on one buffer.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.export import ExportedProgram

from opcarve.capture.source import unique
from opcarve.errors import InputError
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, pinned_copy, update
from opcarve.native.ir.index import Index
from opcarve.runtime.arrays import overlap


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


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same for two tensors that are the same elements of the same memory. An empty one has no memory."""
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def _stored(program: ExportedProgram) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each tensor that a functional program uses and the IR can hold, and whether the program writes it."""
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    changed = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        value = stored.get(spec.target or "")
        if _is_plain(value) and (node.users or spec.target in changed):
            yield str(spec.target), value, spec.target in changed


def _is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    return (
        isinstance(value, torch.Tensor)
        and type(value.data) is torch.Tensor
        and (value.device.type, value.layout, value.is_nested) == ("cpu", torch.strided, False)
        and value.dtype in dtypes.ALL
    )


def _overlapping(tensors: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """The tensors of one storage, in groups such that no element is in two."""
    groups: list[dict[str, torch.Tensor]] = []
    for name, tensor in tensors.items():
        touched = [group for group in groups if any(overlap(tensor, other) for other in group.values())]
        groups = [group for group in groups if not any(group is each for each in touched)]
        groups.append({key: value for group in touched for key, value in group.items()} | {name: tensor})
    return groups


def _windows(group: dict[str, torch.Tensor]) -> list[Window]:
    first, *others = tensors = list(group.values())
    if not others:
        return [Window(Buffer(tuple(first.shape), first.dtype, "state", data=first.detach), tuple(first.shape))]
    if any(other.dtype != first.dtype for other in others):
        raise InputError(f"{' and '.join(group)} are one memory in different dtypes, and it is written; keep just one")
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
        """`programs` are functional, so their signatures say what they write."""
        uses = [use for program in programs for use in _stored(program)]
        written = {_geometry(tensor) for _, tensor, writes in uses if writes}
        distinct = {_geometry(tensor): (name, tensor) for name, tensor, _ in uses}
        storages: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for label, (_, tensor) in zip(unique([name for name, _ in distinct.values()]), distinct.values(), strict=True):
            storages[tensor.untyped_storage().data_ptr()][label] = tensor
        self._windows: dict[tuple[Any, ...], Window] = {}
        for tensors in storages.values():
            if written.isdisjoint(map(_geometry, tensors.values())):
                continue
            for group in _overlapping(tensors):
                if not written.isdisjoint(keys := [_geometry(each) for each in group.values()]):
                    self._windows |= zip(keys, _windows(group), strict=True)

    def window_of(self, value: Any) -> Window | None:
        """None for what never changes."""
        return self._windows.get(_geometry(value)) if _is_plain(value) else None
