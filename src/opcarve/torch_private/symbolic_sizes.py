"""What torch knows of symbolic sizes."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.numbers import int_oo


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


def forget_derived_ranges(program: ExportedProgram) -> None:
    """Loading a `.pt2` files the range of a size such as `n + 1` among the symbols, where decomposing trips on it."""
    for node in program.graph.find_nodes(op="placeholder"):
        if environment := getattr(getattr(node.meta.get("val"), "fake_mode", None), "shape_env", None):
            for size in [each for each in environment.var_to_range if not each.is_Symbol]:
                del environment.var_to_range[size]
            return


def size_guards(program: ExportedProgram) -> list[str]:
    """What tracing assumed of the inputs' sizes, as Python conditions such as `L['x'].size()[0] % 2 == 0`."""
    return list(program._guards_code)


def example_size(size: int | torch.SymInt) -> int:
    """A size's value for the example inputs. Unlike `int`, this does not make torch assume it."""
    return size if isinstance(size, int) else int(size.node.hint or 2)
