"""What torch knows of symbolic sizes."""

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
    return bool(free_unbacked_symbols(value))


def size_limits(size: torch.SymInt) -> dict[str, int]:
    """The `min`, and the `max` if it has one, of a symbolic size."""
    limits = size.node.shape_env.bound_sympy(size.node.expr)
    return {"min": int(max(limits.lower, 0))} | ({} if limits.upper == int_oo else {"max": int(limits.upper)})


def limits_within(number: Any, bound: int) -> tuple[int, int]:
    """The range that the model's checks leave a symbolic integer, cut to `-bound..bound`."""
    limits = number.node.shape_env.bound_sympy(number.node.expr)
    return int(max(limits.lower, -bound)), int(min(limits.upper, bound))


def _environment_of(program: ExportedProgram) -> ShapeEnv | None:
    modes = (getattr(node.meta.get("val"), "fake_mode", None) for node in program.graph.find_nodes(op="placeholder"))
    return next((mode.shape_env for mode in modes if mode and mode.shape_env), None)


def forget_derived_ranges(program: ExportedProgram) -> None:
    """Loading a `.pt2` files the range of a size such as `n + 1` among the symbols, where decomposing trips on it."""
    if environment := _environment_of(program):
        for size in [size for size in environment.var_to_range if not size.is_Symbol]:
            del environment.var_to_range[size]


class _Location(str):
    """Where a guard arose, as `locating_guards` was told, and not as torch puts it."""


def _located_guards(environment: ShapeEnv) -> dict[str, str]:
    sources = environment.var_to_sources
    printer = ShapeGuardPythonPrinter(sources, lambda source: source.name, sources)
    found: dict[str, str] = {}
    for guard in environment.guards:
        if all(sources.get(symbol) for symbol in guard.expr.free_symbols):
            place = guard.sloc.framework_loc
            found.setdefault(printer.doprint(guard.expr), place if isinstance(place, _Location) else "")
    return found


@contextmanager
def locating_guards(locate: Callable[[], str]) -> Iterator[Callable[[], list[str]]]:
    """Note `locate()` with each guard of a trace. The function that this gives lists them, even if the trace fails."""
    environments: dict[int, ShapeEnv] = {}
    source_location = ShapeEnv._get_sloc

    def located(environment: ShapeEnv, framework_loc: str | None = None) -> Any:
        environments[id(environment)] = environment
        return source_location(environment, _Location(locate()) if framework_loc is None else framework_loc)

    with exporting, patch.object(ShapeEnv, "_get_sloc", located):
        yield lambda: [guard for environment in environments.values() for guard in _located_guards(environment)]


def guard_locations(program: ExportedProgram) -> dict[str, str]:
    """For each of the `size_guards`, what `locating_guards` noted. It is empty for another's trace."""
    environment = _environment_of(program)
    return _located_guards(environment) if environment else {}


def size_guards(program: ExportedProgram) -> list[str]:
    """What tracing assumed of the inputs' sizes, as Python conditions such as `L['x'].size()[0] % 2 == 0`."""
    return list(program._guards_code)


def example_size(size: int | torch.SymInt) -> int:
    """A size's value for the example inputs. Unlike `int`, this does not make torch assume it."""
    return size if isinstance(size, int) else int(size.node.hint or 2)
