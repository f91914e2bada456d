"""This module tracks the state that a model keeps in Python, which `torch.export` would freeze at its first value.

The trace is watched for what it changes. Tensors that keep their shape and dtype are *carried*: the model is exported
again with them as buffers. For any other change, `frozen.py` tests whether a later result can depend on it.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.layouts import is_dense_tensor, is_strided
from opcarve.capture.graph.calls import calls_of
from opcarve.capture.graph.signature import state_of, weights
from opcarve.capture.state.carrier import Carrier, attribute_copies_to_model
from opcarve.capture.state.containers import (
    Changes,
    Namespace,
    Slot,
    Snapshot,
    StateContainer,
    TensorContents,
    changed_slots,
    merge_changes,
    shallow_equal,
    tensors_in,
)
from opcarve.capture.state.reachable import reachable_containers
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.modules import buffer_table, calls_inside
from opcarve.common.torch_private.programs import storage_of


class _HasProgram(Protocol):
    @property
    def program(self) -> ExportedProgram: ...


Trace = TypeVar("Trace", bound=_HasProgram)


@dataclass(frozen=True, kw_only=True)
class PythonState:
    """This record holds what tracing some modules did to their Python objects. All of it has been undone."""

    programs: list[ExportedProgram]
    initial: Snapshot
    """The contents of every reachable container before the first trace."""
    changed: Changes
    carried: list[Slot]
    """The slots whose tensors the programs carry as buffers."""
    containers: tuple[StateContainer, ...]
    """The containers that a call of the modules changes."""
    carried_names: Mapping[ExportedProgram, tuple[str, ...]]
    """The names of the state that a program carries, and that a plain `torch.export` would freeze."""


def _can_replace(old: Any, new: Any) -> bool:
    """Return whether a leaf is unchanged, or is a tensor whose new value would fit a buffer made for the old one."""
    if not isinstance(old, torch.Tensor) or isinstance(old, torch.nn.Parameter):
        return shallow_equal(old, new)
    is_static = is_strided(old) and is_strided(new) and all(isinstance(size, int) for size in new.shape)
    return is_static and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


def _is_carriable(old: Any, new: Any) -> bool:
    """Return whether the change of a slot only replaces tensors by others like them."""
    if old is new or not tensors_in(old):
        return False
    old_leaves, old_structure = pytree.tree_flatten(old)
    new_leaves, new_structure = pytree.tree_flatten(new)
    return old_structure == new_structure and all(map(_can_replace, old_leaves, new_leaves))


def _is_in_tables(slot: Slot, table_ids: set[int]) -> bool:
    return isinstance(slot.container, Namespace) and id(slot.container.table) in table_ids


class _Tracker:
    """A tracker traces modules, notes what that changes in their Python objects, and undoes it."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        containers = reachable_containers(*modules)
        self.initial = Snapshot(containers)
        self.changed: Changes = {}
        self._objects = [container for container in containers if not isinstance(container, TensorContents)]
        self._contents = {
            id(container.tensor): container for container in containers if isinstance(container, TensorContents)
        }
        self._carriable: dict[Slot, None] = {}
        """The changed slots whose tensors were replaced by others like them, as an ordered set."""
        self._buffer_table_ids = {id(buffer_table(layer)) for module in modules for layer in module.modules()}

    def trace(self, module: torch.nn.Module, tracer: Callable[[], Trace], carrier: Carrier) -> Trace:
        """Call `tracer`, which exports `module`, with the carrier's buffers in place."""

        @contextmanager
        def watching() -> Iterator[None]:
            # Export swaps the weights before the call and tidies up after it, so only here does a change show.
            before = Snapshot(self._objects)
            with carrier.substituting(module):
                yield
            self._note(before.changed())

        try:
            carrier.register_on(module)
            with calls_inside(module, watching), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
                return tracer()
        finally:
            self.initial.restore()

    def _note(self, changes: Changes) -> None:
        self.changed = merge_changes(self.changed, changes)
        for slot in changed_slots(changes):
            if _is_carriable(self.initial.value_at(slot), slot.get()):
                self._carriable[slot] = None

    def _is_buffer(self, slot: Slot) -> bool:
        return _is_in_tables(slot, self._buffer_table_ids)

    def contents_at(self, *slots: Slot) -> list[TensorContents]:
        """Return the containers of the tensors that some slots hold."""
        tensors = tensors_in([slot.get() for slot in slots])
        return [self._contents[id(tensor)] for tensor in tensors if id(tensor) in self._contents]

    def _slots_to_carry(self, programs: list[ExportedProgram]) -> list[Slot]:
        """Return all the carriable slots, or none if no program reads any.

        It is all or none because in a delay line only the oldest tensor is read, and the others move towards it.
        """
        read_ids = {id(value) for program in programs for node, value in weights(program).items() if node.users}
        carriable_contents = self.contents_at(*self._carriable)
        is_read = any(id(contents.tensor) in read_ids for contents in carriable_contents)
        if not is_read and not any(map(self._is_buffer, self._carriable)):
            return []
        # Where several slots start with one tensor, a move from one to another shows no change.
        changed = set(changed_slots(self.changed))
        aliases = (slot for contents in carriable_contents for slot in contents.stored_in if slot not in changed)
        return list(dict.fromkeys([*self._carriable, *aliases]))

    def carrier_for(self, programs: list[ExportedProgram]) -> Carrier:
        """Return the carrier for the state that the first traces revealed. It is empty if there is none."""
        carrier = Carrier()
        for slot in self._slots_to_carry(programs):
            tensors = tensors_in(slot.get())
            is_unshared = all(len(contents.stored_in) == 1 for contents in self.contents_at(slot))
            if self._is_buffer(slot) and is_unshared:
                carrier.assigned[slot] = tensors
            else:  # It needs memory of its own, since slots that start with one tensor part at the first assignment.
                carrier.assigned[slot] = [tensor.detach().clone() for tensor in tensors]
        written = (self._contents.get(id(tensor)) for program in programs for tensor in state_of(program))
        carrier.written = [
            contents
            for contents in dict.fromkeys(written)
            if contents and not all(map(self._is_buffer, contents.stored_in))
        ]
        return carrier


def _carried_names(module: torch.nn.Module, program: ExportedProgram, carrier: Carrier) -> tuple[str, ...]:
    """Name the state that only the carrier keeps. Export itself follows assignments to the top module's buffers."""
    state = set(state_of(program))
    assigned = [
        slot.name
        for slot, buffers in carrier.assigned.items()
        if not _is_in_tables(slot, {id(buffer_table(module))}) and not state.isdisjoint(buffers)
    ]
    return *assigned, *(contents.name for contents in carrier.written if contents.tensor in state)


def trace_with_state(tracers: Sequence[tuple[torch.nn.Module, Callable[[], Trace]]]) -> tuple[list[Trace], PythonState]:
    """Run the function that exports every module, and run it again with carried buffers if the modules need any."""
    modules = [module for module, _ in tracers]
    tracker = _Tracker(modules)
    traces = [tracker.trace(module, tracer, Carrier()) for module, tracer in tracers]
    programs = [trace.program for trace in traces]
    if carrier := tracker.carrier_for(programs):
        traces = [tracker.trace(module, tracer, carrier) for module, tracer in tracers]
        programs = [trace.program for trace in traces]
        carrier.drop_unread(programs)
        for program in programs:
            attribute_copies_to_model(program)
    return traces, PythonState(
        programs=programs,
        initial=tracker.initial,
        changed=tracker.changed,
        carried=list(carrier.assigned),
        containers=(*tracker.changed, *tracker.contents_at(*carrier.assigned)),
        carried_names={
            program: _carried_names(module, program, carrier) for module, program in zip(modules, programs, strict=True)
        },
    )


def mutable_weights(program: ExportedProgram) -> list[torch.Tensor]:
    """Return the weights that a call may change. Every buffer counts, since `batch_norm` writes without saying so."""
    buffers = (weight for weight in weights(program).values() if not isinstance(weight, torch.nn.Parameter))
    return list(dict.fromkeys(filter(is_dense_tensor, (*state_of(program), *buffers))))


def mutable_state(program: ExportedProgram, python_state: Iterable[StateContainer]) -> list[StateContainer]:
    """Return all that a call of a program or of its module may change, given the `python_state` of its notes."""
    return [*python_state, *(TensorContents("", weight) for weight in mutable_weights(program))]


def data_assignment_site(program: ExportedProgram) -> str | None:
    """Return the line at which the model assigns to a weight's `.data`. Export records only the check before it."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default
    weight_nodes = weights(program)
    for node in program.graph.find_nodes(op="call_function", target=check):
        target, value = node.args
        if target in weight_nodes and storage_of(target.meta["val"]) != storage_of(value.meta["val"]):
            return str(next(call.site for call in calls_of(program) if call.node is node))
    return None
