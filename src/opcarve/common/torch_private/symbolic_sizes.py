"""This module reads what torch knows of symbolic sizes: their ranges, example values and guards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ShapeGuardPythonPrinter, free_unbacked_symbols
from torch.utils._sympy.numbers import int_oo

from opcarve.common.torch_private.tracing import exporting


def depends_on_data(value: Any) -> bool:
    """Return whether a traced value has a size that only the tensors' elements decide."""
    return bool(free_unbacked_symbols(value))


def size_limits(size: torch.SymInt) -> dict[str, int]:
    """Return the `min`, and the `max` if it has one, of a symbolic size."""
    limits = size.node.shape_env.bound_sympy(size.node.expr)
    low = int(max(limits.lower, 0))
    return {"min": low} if limits.upper == int_oo else {"min": low, "max": int(limits.upper)}


def limits_within(number: Any, bound: int) -> tuple[int, int]:
    """Return the range that the model's checks leave a symbolic integer, cut to `-bound..bound`."""
    limits = number.node.shape_env.bound_sympy(number.node.expr)
    return int(max(limits.lower, -bound)), int(min(limits.upper, bound))


def _environment_of(program: ExportedProgram) -> ShapeEnv | None:
    modes = (getattr(node.meta.get("val"), "fake_mode", None) for node in program.graph.find_nodes(op="placeholder"))
    return next((mode.shape_env for mode in modes if mode and mode.shape_env), None)


def has_data_sizes(program: ExportedProgram) -> bool:
    """Return whether any call of a program reads a size or a number from the tensors' elements."""
    modules = [module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    return any(node.meta.get("unbacked_bindings") for module in modules for node in module.graph.nodes)


def forget_derived_ranges(program: ExportedProgram) -> None:
    """Remove the ranges of sizes such as `n + 1`, which loading files among the symbols, where decomposition trips."""
    if environment := _environment_of(program):
        for size in [size for size in environment.var_to_range if not size.is_Symbol]:
            del environment.var_to_range[size]


class _Location(str):
    """This marks a guard's location as one that `locating_guards` noted, and not torch's own."""


def _located_guards(environment: ShapeEnv) -> dict[str, str]:
    """Return the guards on the inputs' sizes as Python conditions, with their locations."""
    sources = environment.var_to_sources
    printer = ShapeGuardPythonPrinter(sources, lambda source: source.name, sources)
    locations: dict[str, str] = {}
    for guard in environment.guards:
        if all(sources.get(symbol) for symbol in guard.expr.free_symbols):
            location = guard.sloc.framework_loc
            locations.setdefault(printer.doprint(guard.expr), location if isinstance(location, _Location) else "")
    return locations


@contextmanager
def locating_guards(locate: Callable[[], str]) -> Iterator[Callable[[], list[str]]]:
    """Note `locate()` with every guard of a trace. Yield a function that lists the guards, even if the trace fails."""
    environments: dict[int, ShapeEnv] = {}
    source_location = ShapeEnv._get_sloc

    def located(environment: ShapeEnv, framework_loc: str | None = None) -> Any:
        environments[id(environment)] = environment
        return source_location(environment, _Location(locate()) if framework_loc is None else framework_loc)

    with exporting, patch.object(ShapeEnv, "_get_sloc", located):
        yield lambda: [guard for environment in environments.values() for guard in _located_guards(environment)]


def guard_locations(program: ExportedProgram) -> dict[str, str]:
    """Return what `locating_guards` noted for the `size_guards`. The notes are empty if another tool traced it."""
    environment = _environment_of(program)
    return _located_guards(environment) if environment else {}


def size_guards(program: ExportedProgram) -> list[str]:
    """Return what tracing assumed of the inputs' sizes, as Python conditions such as `L['x'].size()[0] % 2 == 0`."""
    return list(program._guards_code)


def example_size(size: int | torch.SymInt) -> int:
    """Return a size's value for the example inputs. Unlike `int`, this does not make torch assume it."""
    return size if isinstance(size, int) else int(size.node.hint or 2)
