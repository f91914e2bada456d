"""A model on a GPU is read through a copy on the CPU. The user's own is left as it was."""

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

Value = TypeVar("Value")

_CPU = torch.device("cpu")


def is_elsewhere(value: Any) -> bool:
    """Whether it is a tensor on an accelerator, or names one."""
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type not in ("cpu", "meta")


def on_cpu(values: Value) -> Value:
    """Arguments, with each tensor that is elsewhere copied."""
    if not any(map(is_elsewhere, pytree.tree_leaves(values))):
        return values
    moved: Value = pytree.tree_map_only(torch.Tensor, lambda each: each.cpu() if is_elsewhere(each) else each, values)
    return moved


def _cpu_twins(tensors: Iterable[torch.Tensor]) -> dict[int, Any]:
    """By the original's id, as `deepcopy` remembers its copies. Tensors that share memory still do."""
    distinct = {id(each): each for each in tensors if is_elsewhere(each)}
    sharers = Counter(map(storage_of, distinct.values()))
    memories: dict[object, torch.UntypedStorage] = {}
    twins = {}
    for key, tensor in distinct.items():
        if (memory := storage_of(tensor)) is not None and sharers[memory] > 1:
            if memory not in memories:
                memories[memory] = tensor.untyped_storage().cpu()
            twin = torch.empty(0, dtype=tensor.dtype)
            twin.set_(memories[memory], tensor.storage_offset(), tensor.shape, tensor.stride())
        else:
            twin = tensor.detach().cpu()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        twins[key] = torch.nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
    return twins


def modules_on_cpu(modules: list[torch.nn.Module]) -> list[torch.nn.Module]:
    """The modules themselves if they are on the CPU. Copies share with one another what the originals do."""
    members = [each for module in modules for each in module.modules()]
    own = [*(each for module in modules for each in (*module.parameters(), *module.buffers()))]
    attributes = [value for member in members for value in vars(member).values()]
    if not any(map(is_elsewhere, (*own, *attributes))):
        return modules
    held = [each.tensor for each in reachable_containers(*modules) if isinstance(each, TensorContents)]
    twins = _cpu_twins([*own, *held])
    twins |= {id(each): _CPU for each in attributes if isinstance(each, torch.device) and is_elsewhere(each)}
    try:
        return copy.deepcopy(modules, twins)
    except Exception as error:
        raise InputError(f"the model cannot be copied to the CPU: {cause_of(error)}; move it with .cpu()") from error


def program_on_cpu(program: ExportedProgram) -> ExportedProgram:
    values = [node.meta.get("val") for node in program.graph.nodes]
    if not any(map(is_elsewhere, pytree.tree_leaves(values))):
        return program
    twins = _cpu_twins(each for each in (*program.state_dict.values(), *program.constants.values()))
    return move_to_device_pass(copy.deepcopy(program, twins), _CPU)
