"""This module copies a model from a GPU to the CPU, and leaves the user's own as it was."""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from opcarve.capture.state.containers import TensorContents
from opcarve.capture.state.reachable import reachable_containers
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import InputError, cause_of

Tree = TypeVar("Tree")

_CPU = torch.device("cpu")


def is_elsewhere(value: Any) -> bool:
    """Return whether a value is a tensor on an accelerator, or the `torch.device` of one."""
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type not in ("cpu", "meta")


def on_cpu(values: Tree) -> Tree:
    """Return a pytree with a CPU copy of every tensor that is on an accelerator."""
    if not any(map(is_elsewhere, pytree.tree_leaves(values))):
        return values
    moved: Tree = pytree.tree_map_only(
        torch.Tensor, lambda tensor: tensor.cpu() if is_elsewhere(tensor) else tensor, values
    )
    return moved


def _deepcopy_memo(tensors: Iterable[torch.Tensor]) -> dict[int, Any]:
    """Return CPU copies by the original's id, as the memo of `deepcopy`. Tensors that share memory still do."""
    originals = {id(tensor): tensor for tensor in tensors if is_elsewhere(tensor)}
    users_of_storage = Counter(map(storage_of, originals.values()))
    cpu_storages: dict[object, torch.UntypedStorage] = {}
    memo = {}
    for key, tensor in originals.items():
        storage = storage_of(tensor)
        if storage is not None and users_of_storage[storage] > 1:
            if storage not in cpu_storages:
                cpu_storages[storage] = tensor.untyped_storage().cpu()
            moved = torch.empty(0, dtype=tensor.dtype)
            moved.set_(cpu_storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        else:
            moved = tensor.detach().cpu()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        memo[key] = torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
    return memo


def modules_on_cpu(modules: list[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return the modules themselves if they are on the CPU, or else copies that share what the originals share."""
    weights = [weight for module in modules for weight in (*module.parameters(), *module.buffers())]
    attributes = [value for module in modules for layer in module.modules() for value in vars(layer).values()]
    if not any(map(is_elsewhere, (*weights, *attributes))):
        return modules
    containers = reachable_containers(*modules)
    other_tensors = [container.tensor for container in containers if isinstance(container, TensorContents)]
    memo = _deepcopy_memo([*weights, *other_tensors])
    memo |= {id(value): _CPU for value in attributes if isinstance(value, torch.device) and is_elsewhere(value)}
    try:
        return copy.deepcopy(modules, memo)
    except Exception as error:
        raise InputError(f"the model cannot be copied to the CPU: {cause_of(error)}; move it with .cpu()") from error


def program_on_cpu(program: ExportedProgram) -> ExportedProgram:
    """Return the program itself if it is on the CPU, or else a copy there."""
    traced_values = [node.meta.get("val") for node in program.graph.nodes]
    if not any(map(is_elsewhere, pytree.tree_leaves(traced_values))):
        return program
    weights: list[Any] = [*program.state_dict.values(), *program.constants.values()]
    return move_to_device_pass(copy.deepcopy(program, _deepcopy_memo(weights)), _CPU)
