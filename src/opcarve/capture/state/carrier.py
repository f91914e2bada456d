"""This module turns tensors in Python objects into buffers while a module is traced, so its program carries them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opcarve.capture.graph.calls import op_name
from opcarve.capture.graph.signature import weights
from opcarve.capture.sites import frames_in
from opcarve.capture.state.containers import Slot, TensorContents, tensors_in
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.modules import buffer_table
from opcarve.common.torch_private.programs import version_of


def _replace_tensors(slot: Slot, replacements: Sequence[torch.Tensor]) -> None:
    remaining = iter(replacements)
    slot.set(pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), slot.get()))


def _is_store(node: Node) -> bool:
    return op_name(node.target) == "aten::copy_"


def _is_made_by_carrier(node: Node) -> bool:
    """Return whether the innermost frame of a call is in this file, and not in the model."""
    files = [file for file, _ in frames_in(node.meta.get("stack_trace"))]
    return bool(files) and files[-1] == __file__


def attribute_copies_to_model(program: ExportedProgram) -> None:
    """Give every copy of carried state the model's line that reads the old value, or computes the new one."""
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    model_calls = dict.fromkeys(node for node in calls if not _is_made_by_carrier(node))
    for node in filter(_is_made_by_carrier, calls):
        nearest_first = *node.all_input_nodes, *node.users, *model_calls
        nearest = next((candidate for candidate in nearest_first if candidate in model_calls), None)
        if nearest:
            node.meta |= {key: nearest.meta[key] for key in ("stack_trace", "nn_module_stack") if key in nearest.meta}


class Carrier:
    """A carrier holds the buffers that stand for a model's Python state. It is false if there are none."""

    def __init__(self) -> None:
        self.assigned: dict[Slot, list[torch.Tensor]] = {}
        """The slots that the model assigns to, with a buffer for every tensor in them."""
        self.written: list[TensorContents] = []
        """The tensors that the model writes in place. Each is its own buffer."""
        self._buffer_names: dict[torch.Tensor, str] = {}
        self._added_names: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.assigned or self.written)

    def register_on(self, module: torch.nn.Module) -> None:
        """Add those of the buffers that the module lacks. The caller restores the module."""
        self._buffer_names = {tensor: name for name, tensor in module.named_buffers()}
        self._added_names = []
        buffers = [(slot.name, tensor) for slot, tensors in self.assigned.items() for tensor in tensors]
        buffers += [(contents.name, contents.tensor) for contents in self.written]
        for path, tensor in buffers:
            if tensor not in self._buffer_names:
                name = "_".join(["state", *re.findall(r"[A-Za-z0-9]+", path)])
                while hasattr(module, name):
                    name += "_"
                buffer_table(module)[name] = tensor
                self._buffer_names[tensor] = name
                self._added_names.append(name)

    @contextmanager
    def substituting(self, module: torch.nn.Module) -> Iterator[None]:
        """Put the traced buffers into the slots for the traced call, and afterwards store what the slots then hold."""
        graph_inputs = dict(module.named_buffers(remove_duplicate=False))
        traced: dict[Any, torch.Tensor] = {tensor: graph_inputs[name] for tensor, name in self._buffer_names.items()}
        self._substitute_written(traced)
        # The model gets copies: it may still hold, or return, the old values when the new ones are stored.
        copies = {slot: [traced[buffer].clone() for buffer in buffers] for slot, buffers in self.assigned.items()}
        for slot, tensors in copies.items():
            _replace_tensors(slot, tensors)
        # A model that lists its own buffers must not find these among them.
        hidden = {name: buffer_table(module).pop(name) for name in self._added_names}
        try:
            yield
        finally:
            buffer_table(module).update(hidden)
        for slot, buffers in self.assigned.items():
            for buffer, copy, value in zip(buffers, copies[slot], tensors_in(slot.get()), strict=True):
                # An inference tensor keeps no version, so it may have been written in place.
                if value is not copy or version_of(copy) or copy.is_inference():
                    traced[buffer].copy_(value)

    def _substitute_written(self, traced: Mapping[Any, torch.Tensor]) -> None:
        for contents in self.written:
            for slot in contents.stored_in:
                if slot not in self.assigned:
                    held = tensors_in(slot.get())
                    _replace_tensors(slot, [traced[tensor] if tensor is contents.tensor else tensor for tensor in held])

    def drop_unread(self, programs: Sequence[ExportedProgram]) -> None:
        """Remove the unused copies of the buffers, and the stores to any that no program reads, which is not state."""
        users: dict[Any, list[Node]] = {buffer: [] for buffers in self.assigned.values() for buffer in buffers}
        for program in programs:
            for node, value in weights(program).items():
                if value in users:
                    users[value].extend(node.users)
        for nodes in users.values():
            is_read = any(node.users for node in nodes)
            for node in nodes:
                if not node.users and not (is_read and _is_store(node)):
                    node.graph.erase_node(node)
        for program in programs:
            program.graph_module.recompile()
