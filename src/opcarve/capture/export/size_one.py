"""Whether a program is right where a dynamic axis has size 1.

Tracing takes every such axis for 2 or more, and leaves no guard: it passes `if x.shape[0] > 1`, and `squeeze` keeps
the axis. Most graphs serve 1 all the same, so the graph is run at that size and held against the model.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Interpreter, Node

from opcarve.capture.eager.index_checks import checking_indices
from opcarve.capture.eager.runs import Inputs, call_repeatably, perturbed, results_agree, with_axes
from opcarve.capture.graph.calls import Call, op_name
from opcarve.capture.graph.signature import user_inputs, user_outputs, weights
from opcarve.capture.model import Captured
from opcarve.capture.state.containers import Snapshot
from opcarve.capture.state.tracking import changeable
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import size_checker
from opcarve.errors import InputError

Axes = list[tuple[str, int]]
"""Axes by input and number."""

_SQUEEZES = "aten::squeeze", "aten::squeeze.dim", "aten::squeeze.dims"


class _AsCompiled(Interpreter):
    """Runs a graph as every compiler reads it: `squeeze` drops the axes that it dropped when it was traced."""

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if op_name(node.target) not in _SQUEEZES or result.dim() == node.meta["val"].dim():
            return result
        source = node.all_input_nodes[0]
        traced = source.meta["val"].shape
        axes = pytree.tree_leaves((node.args[1:], node.kwargs)) or range(len(traced))
        return self.env[source].squeeze([axis for axis in axes if isinstance(traced[axis], int)])


def _differs(model: Captured, inputs: Inputs) -> bool:
    """False also where the model itself refuses these inputs."""
    program = model.program
    start = Snapshot(changeable(program))

    def run_graph(*args: Any, **kwargs: Any) -> Any:
        values = weights(program) | dict(zip(user_inputs(program), pytree.tree_leaves((args, kwargs)), strict=True))
        results = _AsCompiled(program.graph_module).run(*map(values.get, program.graph.find_nodes(op="placeholder")))
        return results[len(results) - len(user_outputs(program)) :]

    def outcome(function: Callable[..., Any], given: Inputs) -> list[Any] | None:
        try:
            with checking_indices(program):
                return call_repeatably(function, given)
        except Exception:
            return None
        finally:
            start.restore()

    # Examples of zeros or ones would give one result on both sides of many a branch.
    for given in (perturbed(inputs, 1, integers=False), inputs):
        if (expected := outcome(model.eager, given)) is not None:
            return (found := outcome(run_graph, given)) is None or not results_agree(found, expected)
    return False


def _passes_guards(model: Captured, inputs: Inputs) -> bool:
    try:
        size_checker(model.program, user_inputs(model.program))(pytree.tree_leaves(inputs))
    except (RuntimeError, AssertionError):
        return False
    return True


def _groups_of_axes(model: Captured) -> list[Axes]:
    """The dynamic axes that may be 1. Those that always have one size are together."""
    groups: dict[Any, Axes] = defaultdict(list)
    traced: dict[str, Any] = dict(
        zip(model.inputs, (node.meta.get("val") for node in user_inputs(model.program)), strict=True)
    )
    for name, value in traced.items():
        like = traced[model.linked[0]] if name in model.linked else value
        for axis, size in enumerate(like.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt) and model.ranges.get((name, axis), (1, 1))[0] <= 1:
                groups[size.node.expr].append((name, axis))
    return list(groups.values())


def wrong_at_size_one(model: Captured, *, or_untried: bool = False) -> list[Axes]:
    """Each set of axes for which the program gives a wrong result when they are all 1.

    With `or_untried`, also those that a guard excludes there, since at other lengths of the other axes it may not.
    """
    if model.module is None and not any(call.op in _SQUEEZES for call in model.calls):
        return []
    examples, groups = (model.args, model.kwargs), _groups_of_axes(model)

    def is_wrong(axes: Axes) -> bool:
        inputs = with_axes(examples, model.inputs, dict.fromkeys(axes, 1))
        # Where the two differ on the examples as well, the size is not the cause.
        if not _differs(model, inputs) or not (or_untried or _passes_guards(model, inputs)):
            return False
        return not _differs(model, examples)

    every = [axis for group in groups for axis in group]
    return list(filter(is_wrong, groups)) or ([every] if len(groups) > 1 and is_wrong(every) else [])


def dynamic_squeeze(model: Captured) -> Call | None:
    """The first `squeeze` that keeps a dynamic axis, which it would drop at size 1."""
    for call in model.calls:
        if call.op in _SQUEEZES and not all(isinstance(size, int) for size in call.node.meta["val"].shape):
            return call
    return None


def size_one_error(model: Captured, axes: Axes) -> InputError:
    squeeze = dynamic_squeeze(model)
    cause = f"the squeeze at {squeeze.site}" if squeeze else "a branch on the size"
    names = " and ".join(f"{name}:{axis}" for name, axis in axes)
    return InputError(
        f"the model computes something else at size 1 of {names} than at the sizes that were traced, as {cause} "
        "would; start the dynamic range at 2, and compile size 1 on its own"
    )


def require_whole_ranges(model: Captured) -> None:
    """Refuse a `--dynamic` range that starts at 1 and does not hold there."""
    for axes in wrong_at_size_one(model) if model.ranges else ():
        raise size_one_error(model, axes)
