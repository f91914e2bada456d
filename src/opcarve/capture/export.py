"""A module and its examples to an exported program, with the sizes that the user asked for."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from opcarve.capture.factory import failure
from opcarve.capture.sizes import Ranges, require_input, require_rank, resized
from opcarve.capture.source import Source, named_leaves
from opcarve.errors import InputError
from opcarve.torch_private.graphs import pytree
from opcarve.torch_private.tracing import full_stack_traces

log = logging.getLogger(__name__)


@contextmanager
def quiet_torch() -> Iterator[None]:
    """torch logs a traceback and prints the partial graph before it raises; our one message says the same."""
    if log.isEnabledFor(logging.DEBUG):
        yield
        return
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


def _tensors(source: Source) -> dict[str, torch.Tensor]:
    leaves = named_leaves(source.positional_names(), source.args, source.kwargs)
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def spread_ranges(source: Source, ranges: Ranges) -> Ranges:
    """Check the ranges, and extend each to the inputs that share its axis."""
    tensors, spread = _tensors(source), {}
    for (name, axis), limits in ranges.items():
        require_input("--dynamic", name, tensors)
        if axis >= tensors[name].dim():
            raise InputError(f"--dynamic: {name} has {tensors[name].dim()} axes, counted from 0; choose one of them")
        spread.update({(other, axis): limits for other in (source.linked if name in source.linked else [name])})
    return spread


def with_sizes(source: Source, shapes: Mapping[str, tuple[int, ...]], ranges: Ranges) -> Source:
    """Resize the examples. A dynamic axis needs a size of two or more, since export takes 0 and 1 as fixed."""
    tensors = _tensors(source)
    wanted = {name: list(tensor.shape) for name, tensor in tensors.items()}
    for name, shape in shapes.items():
        require_input("--shape", name, tensors)
        require_rank(name, shape, wanted[name])
        wanted[name] = list(shape)
    for (name, axis), (low, high) in ranges.items():
        wanted[name][axis] = min(max(wanted[name][axis], low, 2), high)
    seen: set[int] = set()
    sizes = iter(wanted.values())

    def prepare(example: torch.Tensor) -> torch.Tensor:
        # Export would merge two inputs that are given as one tensor.
        repeated = id(example) in seen
        seen.add(id(example))
        return resized(example.clone() if repeated else example, next(sizes))

    args, kwargs = pytree.tree_map_only(torch.Tensor, prepare, (source.args, source.kwargs))
    return dataclasses.replace(source, args=args, kwargs=kwargs)


def _check_names(module: torch.nn.Module) -> None:
    """torch.fx writes a weight's name into Python source without escaping it, and fails later with a SyntaxError."""
    for name, _ in (*module.named_parameters(), *module.named_buffers()):
        if re.search(r'["\\\n\r]', name):
            raise InputError(f"torch.fx cannot take a double quote, backslash or line break in {name!r}; rename it")


def export(source: Source, ranges: Ranges) -> ExportedProgram:
    _check_names(source.module)
    dynamic: Any = ShapesCollection() if ranges else None
    for name, tensor in _tensors(source).items():
        if axes := {axis: Dim.DYNAMIC(min=low, max=high) for (key, axis), (low, high) in ranges.items() if key == name}:
            dynamic[tensor] = axes
    try:
        with torch.no_grad(), full_stack_traces(), quiet_torch():
            return torch.export.export(source.module, source.args, source.kwargs, dynamic_shapes=dynamic, strict=False)
    except Exception as error:
        remedy = "change that line or the example inputs; -v shows torch's log"
        raise InputError(f"torch.export cannot capture the model: {failure(error)}; {remedy}") from error
