"""Compiles an exported program to a package with AOTInductor, and loads that package as a callable."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from opcarve.common.torch_private.aot_inductor import compile_and_package, package_runner
from opcarve.common.torch_private.graphs import pytree

Runner = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def compile_package(
    program: torch.export.ExportedProgram,
    path: Path,
    options: Mapping[str, Any] | None = None,
    examples: tuple[Sequence[Any], Mapping[str, Any]] | None = None,
) -> None:
    """Write the package to `path`, which ends in `.pt2`. It raises where Inductor or the C++ compiler does.

    `options` are Inductor's, such as `freezing` and `cpp.threads`. `examples` are `(args, kwargs)`, and replace
    the program's own, which a saved program may lack.
    """
    if examples is not None:
        program = copy.copy(program)
        args, kwargs = examples
        program.example_inputs = tuple(args), dict(kwargs)
    # Precompiling the headers takes longer than it saves on the few packages that one process compiles.
    options = {"aot_inductor.precompile_headers": False, **(options or {})}
    with torch.no_grad():  # With gradients on, `freezing` is ignored in silence.
        compile_and_package(program, path, options)


def load(path: Path, name: str = "model") -> Runner:
    """Return the compiled code. It takes `tensors(inputs)`, gives the result's leaves, and writes as the model does."""
    return package_runner(path, name)


def tensors(inputs: Any) -> list[torch.Tensor]:
    """Return what a runner takes of these inputs. Numbers and other constants were fixed when it was compiled."""
    return [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
