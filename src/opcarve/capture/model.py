"""These records describe a captured model: one exported graph, or several entries."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.model import named_leaves
from opcarve.capture.graph.calls import Call, calls_of
from opcarve.capture.sizes import Ranges
from opcarve.capture.state.containers import StateContainer
from opcarve.errors import InputError

Model = str | os.PathLike[str] | torch.nn.Module | ExportedProgram | Mapping[str, Any]
"""A mapping holds entries by name. An entry is `(module, args)`, `(module, args, kwargs)` or an ExportedProgram."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ExportNotes:
    """The notes hold what exporting a module revealed and its program does not show. A loaded program has none."""

    python_state: tuple[StateContainer, ...] = ()
    """The Python objects that a call of the module changes. Whoever runs the module restores these afterwards."""
    carried_state: tuple[str, ...] = ()
    """The names of the state that the program carries, and that a plain `torch.export` would freeze."""
    obstacles: tuple[str, ...] = ()
    """The reasons why another tool, calling `torch.export` on the module itself, would not get this program."""
    weights_read: Mapping[object, str] = field(default_factory=dict)
    """The storage of every weight whose values the Python code read, with the first line that did."""


@dataclass(frozen=True, eq=False)
class Captured:
    """A captured graph holds an exported program, its example inputs, and the module that it came from."""

    label: str
    """The model as the user named it."""
    program: ExportedProgram
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: torch.nn.Module | None = None
    """The module that was exported, or None if the model came as a program."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    """The inputs that a caller may leave out, with the value that then fills them."""
    ranges: Ranges = field(default_factory=dict)
    """The ranges that `--dynamic` asked for. A program's own are in its `range_constraints`."""
    linked: Sequence[str] = ()
    """The inputs whose dynamic axes are one and the same, such as tokens and their mask."""
    problem: str | None = None
    """The reason why running the program would give wrong results. Its operators can still be listed."""
    fixed_axis_error: str | None = None
    """If export fixed a dynamic axis at one length, the message for a caller that cannot export again at others."""
    notes: ExportNotes = field(default_factory=ExportNotes)

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        return calls_of(self.program)

    @cached_property
    def eager(self) -> torch.nn.Module:
        """Return the reference: the user's own module where there is one, so that a fault of export shows too."""
        return self.module if self.module is not None else self.program.module(check_guards=False)

    @cached_property
    def positional_names(self) -> list[str]:
        """Return a name for every positional argument, making one up where the program records none."""
        signature = self.program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or []
        return [names[index] if index < len(names) else f"input_{index}" for index in range(len(self.args))]

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Return every leaf of the example inputs by name, in the graph's order."""
        return named_leaves(self.positional_names, self.args, self.kwargs)


@dataclass(frozen=True, eq=False)
class Entries:
    """Entries are the captured graphs of one model, by name. A model with one graph has the entry UNNAMED."""

    label: str
    """The model as the user named it."""
    captured: Mapping[str, Captured]

    @property
    def calls(self) -> list[Call]:
        return [call for entry in self.captured.values() for call in entry.calls]

    def only(self, doing: str) -> Captured:
        """Return the one graph, or refuse a model that has several. `doing` names the work, for the message."""
        if len(self.captured) > 1:
            raise InputError(
                f"{doing} takes one entry, and {self.label} has {', '.join(self.captured)}; choose one with --entry"
            )
        return next(iter(self.captured.values()))
