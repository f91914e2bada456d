"""This module applies `--shape` and `--dynamic` to a module's example inputs."""

from dataclasses import replace

import torch

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.eager.resize import resized
from opcarve.capture.graph.overlap import without_aliasing
from opcarve.capture.sizes import InputShapes, Ranges, require_input, require_rank
from opcarve.common.torch_private.graphs import pytree
from opcarve.errors import InputError


def spread_ranges(model: EagerModel, ranges: Ranges) -> Ranges:
    """Check the ranges, count their axes from the front, and extend them to the inputs that share those axes."""
    tensors = model.tensors()
    spread = {}
    for (name, axis), limits in ranges.items():
        require_input("--dynamic", name, tensors)
        rank = tensors[name].dim()
        if not -rank <= axis < rank:
            raise InputError(f"--dynamic: {name} has {rank} axes, counted from 0; choose one of them")
        for linked_name in model.linked if name in model.linked else [name]:
            spread[linked_name, axis % rank] = limits
    return spread


def with_sizes(model: EagerModel, shapes: InputShapes, ranges: Ranges) -> EagerModel:
    """Return the model with its examples resized to the shapes, and then into the ranges."""
    new_shapes = {name: list(tensor.shape) for name, tensor in model.tensors().items()}
    for name, shape in shapes.items():
        require_input("--shape", name, new_shapes)
        require_rank(name, shape, new_shapes[name])
        new_shapes[name] = list(shape)
    for (name, axis), limits in ranges.items():
        new_shapes[name][axis] = limits.traceable(new_shapes[name][axis])
    examples = without_aliasing((model.args, model.kwargs), (*model.module.parameters(), *model.module.buffers()))
    remaining = iter(new_shapes.values())
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda example: resized(example, next(remaining)), examples)
    return replace(model, args=args, kwargs=kwargs)
