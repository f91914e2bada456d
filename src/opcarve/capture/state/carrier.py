"""Buffers that stand for tensors in Python objects while a module is exported, so that its program carries them."""

import re
from collections.abc import Iterator, Sequence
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


def _replace_tensors(place: Slot, others: Sequence[torch.Tensor]) -> None:
    remaining = iter(others)
    place.set(pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), place.get()))


def _is_store(node: Node) -> bool:
    return op_name(node.target) == "aten::copy_"


def _is_carriers(node: Node) -> bool:
    """Whether the call was made here, and not by the model."""
    return [file for file, _ in frames_in(node.meta.get("stack_trace"))[-1:]] == [__file__]


def place_in_model(program: ExportedProgram) -> None:
    """Give each copy of carried state the model's line that reads the old value, or computes the new one."""
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    models_own = {node: None for node in calls if not _is_carriers(node)}
    for node in filter(_is_carriers, calls):
        neighbours = *node.all_input_nodes, *node.users, *models_own
        nearest = next((neighbour for neighbour in neighbours if neighbour in models_own), None)
        if nearest:
            node.meta |= {key: nearest.meta[key] for key in ("stack_trace", "nn_module_stack") if key in nearest.meta}


class Carrier:
    def __init__(self) -> None:
        self.assigned: dict[Slot, list[torch.Tensor]] = {}
        """The places that the model assigns to, with a buffer for each tensor in them."""
        self.written: list[TensorContents] = []
        """The tensors that the model writes in place. Each is its own buffer."""
        self._names: dict[torch.Tensor, str] = {}
        self._added: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.assigned or self.written)

    def register_on(self, module: torch.nn.Module) -> None:
        """Add those of the buffers that the module lacks. The caller puts the module back."""
        self._names = {tensor: name for name, tensor in module.named_buffers()}
        self._added = []
        wanted = [(place.name, tensor) for place, tensors in self.assigned.items() for tensor in tensors]
        for origin, tensor in (*wanted, *((each.name, each.tensor) for each in self.written)):
            if tensor not in self._names:
                name = "_".join(["state", *re.findall(r"[A-Za-z0-9]+", origin)])
                while hasattr(module, name):
                    name += "_"
                buffer_table(module)[name], self._names[tensor] = tensor, name
                self._added.append(name)

    @contextmanager
    def standing_in(self, module: torch.nn.Module) -> Iterator[None]:
        """Around the traced call, in which the module's buffers are the graph's inputs."""
        inputs = dict(module.named_buffers(remove_duplicate=False))
        traced: dict[Any, torch.Tensor] = {tensor: inputs[name] for tensor, name in self._names.items()}
        for elements in self.written:
            for place in (each for each in elements.places if each not in self.assigned):
                held = tensors_in(place.get())
                _replace_tensors(place, [traced[each] if each is elements.tensor else each for each in held])
        # The model gets copies: it may still hold, or return, the old values when the new ones are stored.
        copies = {place: [traced[each].clone() for each in buffers] for place, buffers in self.assigned.items()}
        for place, tensors in copies.items():
            _replace_tensors(place, tensors)
        # A model that lists its own buffers must not find these among them.
        hidden = {name: buffer_table(module).pop(name) for name in self._added}
        try:
            yield
        finally:
            buffer_table(module).update(hidden)
        for place, buffers in self.assigned.items():
            for buffer, given, value in zip(buffers, copies[place], tensors_in(place.get()), strict=True):
                if value is not given or version_of(given) or given.is_inference():
                    traced[buffer].copy_(value)

    def drop_unread(self, programs: Sequence[ExportedProgram]) -> None:
        """A buffer that is only ever stored to is not state."""
        users: dict[Any, list[Node]] = {buffer: [] for buffers in self.assigned.values() for buffer in buffers}
        for program in programs:
            for node, value in weights(program).items():
                users.get(value, []).extend(node.users)
        for nodes in users.values():
            is_read = any(node.users for node in nodes)
            for node in nodes:
                if not node.users and not (is_read and _is_store(node)):
                    node.graph.erase_node(node)
        for program in programs:
            program.graph_module.recompile()
