"""State that a model keeps in Python, which `torch.export` would freeze at its first value.

The trace is watched for what it changes. Tensors that keep their shape and dtype are *carried*: the model is exported
again with them as buffers. For any other change `influence.py` asks whether a later result can depend on it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.layouts import is_strided
from opcarve.capture.graph.calls import calls_of
from opcarve.capture.graph.signature import state_of, weights
from opcarve.capture.state.carrier import Carrier, place_in_model
from opcarve.capture.state.containers import (
    Changes,
    Namespace,
    Slot,
    Snapshot,
    StateContainer,
    TensorContents,
    is_dense_tensor,
    merged,
    places_in,
    same,
    tensors_in,
)
from opcarve.capture.state.reachable import reachable_containers
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.modules import buffer_table, calls_inside
from opcarve.common.torch_private.programs import storage_of

Export = tuple[torch.nn.Module, Callable[[], ExportedProgram]]
"""A module, and the function that exports it."""


@dataclass(frozen=True)
class _Effects:
    """What a call of a program's module does in Python."""

    holders: tuple[StateContainer, ...] = ()
    carried: tuple[str, ...] = ()
    """The names of the state that the program has, and an export without opcarve would not."""


_effects: WeakKeyDictionary[ExportedProgram, _Effects] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class PythonState:
    """Programs, and what tracing them did to their modules' Python objects. That has been undone."""

    programs: list[ExportedProgram]
    start: Snapshot
    changed: Changes
    carried: list[Slot]


def _can_replace(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor) or isinstance(old, torch.nn.Parameter):
        return same(old, new)
    fixed = is_strided(old) and is_strided(new) and all(isinstance(size, int) for size in new.shape)
    return fixed and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


def _is_carriable(old: Any, new: Any) -> bool:
    (olds, structure), (news, new_structure) = pytree.tree_flatten(old), pytree.tree_flatten(new)
    return (
        old is not new and bool(tensors_in(old)) and structure == new_structure and all(map(_can_replace, olds, news))
    )


def _is_in(place: Slot, tables: set[int]) -> bool:
    return isinstance(place.holder, Namespace) and id(place.holder.entries) in tables


class _Watcher:
    """Exports modules, notes what that changes, and puts it back."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._holders = reachable_containers(*modules)
        self.start = Snapshot(self._holders)
        self.changed: Changes = {}
        self._carriable: dict[Slot, None] = {}
        """The changed places whose tensors were replaced by others like them."""
        self._elements = {id(each.tensor): each for each in self._holders if isinstance(each, TensorContents)}
        self._buffer_tables = {id(buffer_table(each)) for module in modules for each in module.modules()}

    def trace(
        self, module: torch.nn.Module, export: Callable[[], ExportedProgram], carrier: Carrier
    ) -> ExportedProgram:
        @contextmanager
        def watching() -> Iterator[None]:
            # Export swaps the weights before the call and tidies up after it, so only here does a change show.
            before = Snapshot(each for each in self._holders if not isinstance(each, TensorContents))
            with carrier.standing_in(module):
                yield
            self.changed = merged(self.changed, changed := before.changed())
            carriable = (each for each in places_in(changed) if _is_carriable(self.start.value_at(each), each.get()))
            self._carriable |= dict.fromkeys(carriable)

        try:
            carrier.register_on(module)
            with calls_inside(module, watching), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
                return export()
        finally:
            self.start.restore()

    def _is_buffer(self, place: Slot) -> bool:
        return _is_in(place, self._buffer_tables)

    def elements_at(self, *places: Slot) -> list[TensorContents]:
        tensors = tensors_in([place.get() for place in places])
        return [self._elements[id(each)] for each in tensors if id(each) in self._elements]

    def _places_to_carry(self, programs: list[ExportedProgram]) -> list[Slot]:
        """All or none: in a delay line only the oldest tensor is read, and the others move towards it."""
        used = {id(value) for program in programs for node, value in weights(program).items() if node.users}
        elements = self.elements_at(*self._carriable)
        if not any(map(self._is_buffer, self._carriable)) and used.isdisjoint(id(each.tensor) for each in elements):
            return []
        # Where several places start with one tensor, a move from one to another shows no change.
        changed = set(places_in(self.changed))
        twins = (place for each in elements for place in each.places if place not in changed)
        return list(dict.fromkeys([*self._carriable, *twins]))

    def carrier_for(self, programs: list[ExportedProgram]) -> Carrier:
        carrier = Carrier()
        for place in self._places_to_carry(programs):
            # Otherwise it gets memory of its own: places that start with one tensor part at the first assignment.
            is_own_buffer = self._is_buffer(place) and all(len(each.places) == 1 for each in self.elements_at(place))
            tensors = tensors_in(place.get())
            carrier.assigned[place] = tensors if is_own_buffer else [each.detach().clone() for each in tensors]
        written = (self._elements.get(id(each)) for program in programs for each in state_of(program))
        carrier.written = [
            each for each in dict.fromkeys(written) if each and not all(map(self._is_buffer, each.places))
        ]
        return carrier


def _beyond_export(module: torch.nn.Module, program: ExportedProgram, carrier: Carrier) -> tuple[str, ...]:
    """torch.export itself follows an assignment to a buffer of the outermost module."""
    state = set(state_of(program))
    places = (each for each in carrier.assigned if not _is_in(each, {id(buffer_table(module))}))
    assigned = (each.name for each in places if not state.isdisjoint(carrier.assigned[each]))
    return *assigned, *(each.name for each in carrier.written if each.tensor in state)


def export_with_state(exports: Sequence[Export]) -> PythonState:
    watcher = _Watcher([module for module, _ in exports])
    programs = [watcher.trace(*each, Carrier()) for each in exports]
    if carrier := watcher.carrier_for(programs):
        programs = [watcher.trace(*each, carrier) for each in exports]
        carrier.drop_unread(programs)
        for program in programs:
            place_in_model(program)
    holders = *watcher.changed, *watcher.elements_at(*carrier.assigned)
    for (module, _), program in zip(exports, programs, strict=True):
        _effects[program] = _Effects(holders, _beyond_export(module, program, carrier))
    return PythonState(programs=programs, start=watcher.start, changed=watcher.changed, carried=list(carrier.assigned))


def changes_python_objects(program: ExportedProgram) -> bool:
    return bool(_effects.get(program, _Effects()).holders)


def carried_state(program: ExportedProgram) -> tuple[str, ...]:
    return _effects.get(program, _Effects()).carried


def changeable_weights(program: ExportedProgram) -> list[torch.Tensor]:
    """Every buffer counts, since `batch_norm` writes to its statistics without saying so."""
    buffers = (each for each in weights(program).values() if not isinstance(each, torch.nn.Parameter))
    return list(dict.fromkeys(filter(is_dense_tensor, (*state_of(program), *buffers))))


def changeable(program: ExportedProgram) -> list[StateContainer]:
    """All that a call may change, of the program or of the module that it was exported from."""
    return [
        *_effects.get(program, _Effects()).holders,
        *(TensorContents("", each) for each in changeable_weights(program)),
    ]


def data_assignment(program: ExportedProgram) -> str | None:
    """Where the model assigns to a weight's `.data`. Export records only the check that comes before it."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default
    stored = weights(program)
    for node in program.graph.find_nodes(op="call_function", target=check):
        target, value = (storage_of(each.meta["val"]) for each in node.args)
        if node.args[0] in stored and target != value:
            return str(next(call.site for call in calls_of(program) if call.node is node))
    return None
