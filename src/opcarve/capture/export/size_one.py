"""This module tests whether a program is right where a dynamic axis has length 1.

Tracing takes every such axis for 2 or more, and leaves no guard: it passes `if x.shape[0] > 1`, and `squeeze` keeps
the axis. Most graphs serve 1 all the same, so the graph is run at that length and compared with the model.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Interpreter, Node

from opcarve.capture.eager.index_checks import checking_indices
from opcarve.capture.eager.resize import with_axes
from opcarve.capture.eager.runs import Inputs, call_repeatably, perturbed, results_agree
from opcarve.capture.graph.calls import Call, op_name
from opcarve.capture.graph.signature import user_inputs, user_outputs, weights
from opcarve.capture.model import Captured
from opcarve.capture.state.containers import Snapshot
from opcarve.capture.state.tracking import mutable_state
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import size_checker
from opcarve.errors import InputError

Axes = list[tuple[str, int]]
"""An axis is given by its input's name and its number."""

_SQUEEZES = "aten::squeeze", "aten::squeeze.dim", "aten::squeeze.dims"


class _AsCompiled(Interpreter):
    """This runs a graph as every compiler reads it: `squeeze` drops the axes that it dropped when it was traced."""

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if op_name(node.target) not in _SQUEEZES or result.dim() == node.meta["val"].dim():
            return result
        operand = node.all_input_nodes[0]
        traced_shape = operand.meta["val"].shape
        axes = pytree.tree_leaves((node.args[1:], node.kwargs)) or range(len(traced_shape))
        return self.env[operand].squeeze([axis for axis in axes if isinstance(traced_shape[axis], int)])


def _graph_differs(model: Captured, inputs: Inputs) -> bool:
    """Return whether the graph fails or differs from the model on inputs of these sizes, which the model accepts."""
    program = model.program
    snapshot = Snapshot(mutable_state(program, model.notes.python_state))

    def run_graph(*args: Any, **kwargs: Any) -> Any:
        values = weights(program) | dict(zip(user_inputs(program), pytree.tree_leaves((args, kwargs)), strict=True))
        results = _AsCompiled(program.graph_module).run(*map(values.get, program.graph.find_nodes(op="placeholder")))
        updated_count = len(results) - len(user_outputs(program))  # The new values of the state come first.
        return results[updated_count:]

    def try_call(function: Callable[..., Any], arguments: Inputs) -> list[Any] | None:
        try:
            with checking_indices(program):
                return call_repeatably(function, arguments)
        except Exception:
            return None
        finally:
            snapshot.restore()

    # Examples of zeros or ones would give one result on both sides of many a branch.
    for arguments in (perturbed(inputs, 1, integers=False), inputs):
        expected = try_call(model.eager, arguments)
        if expected is not None:
            actual = try_call(run_graph, arguments)
            return actual is None or not results_agree(actual, expected)
    return False


def _passes_guards(model: Captured, inputs: Inputs) -> bool:
    try:
        size_checker(model.program, user_inputs(model.program))(pytree.tree_leaves(inputs))
    except (RuntimeError, AssertionError):
        return False
    return True


def _axes_that_may_be_one(model: Captured) -> list[Axes]:
    """Return the dynamic axes whose range includes 1, grouping those that always have the same length."""
    groups: dict[Any, Axes] = defaultdict(list)
    traced_values = (node.meta.get("val") for node in user_inputs(model.program))
    traced: dict[str, Any] = dict(zip(model.inputs, traced_values, strict=True))
    for name, value in traced.items():
        if not isinstance(value, torch.Tensor):
            continue
        shape = traced[model.linked[0]].shape if name in model.linked else value.shape
        for axis, size in enumerate(shape):
            low, _ = model.ranges.get((name, axis), (1, 1))
            if isinstance(size, torch.SymInt) and low <= 1:
                groups[size.node.expr].append((name, axis))
    return list(groups.values())


def wrong_at_size_one(model: Captured, *, or_untried: bool = False) -> list[Axes]:
    """Return every set of axes for which the program gives a wrong result when they are all 1.

    With `or_untried`, include those that a guard excludes there, since at other lengths of the other axes it may not.
    """
    if model.module is None and not any(call.op in _SQUEEZES for call in model.calls):
        return []
    examples = model.args, model.kwargs

    def is_wrong(axes: Axes) -> bool:
        inputs = with_axes(examples, model.inputs, dict.fromkeys(axes, 1))
        if not _graph_differs(model, inputs) or not (or_untried or _passes_guards(model, inputs)):
            return False
        # Where the two differ on the examples as well, the size is not the cause.
        return not _graph_differs(model, examples)

    groups = _axes_that_may_be_one(model)
    if wrong_groups := list(filter(is_wrong, groups)):
        return wrong_groups
    all_axes = [axis for group in groups for axis in group]
    return [all_axes] if len(groups) > 1 and is_wrong(all_axes) else []


def dynamic_squeeze(model: Captured) -> Call | None:
    """Return the first `squeeze` that keeps a dynamic axis, which it would drop at length 1."""
    for call in model.calls:
        if call.op in _SQUEEZES and not all(isinstance(size, int) for size in call.node.meta["val"].shape):
            return call
    return None


def size_one_error(model: Captured, axes: Axes) -> InputError:
    """Return the user's error for axes that `wrong_at_size_one` found."""
    squeeze = dynamic_squeeze(model)
    cause = f"the squeeze at {squeeze.site}" if squeeze else "a branch on the size"
    names = " and ".join(f"{name}:{axis}" for name, axis in axes)
    return InputError(
        f"the model computes something else at size 1 of {names} than at the sizes that were traced, as {cause} "
        "would; start the dynamic range at 2, and compile size 1 on its own"
    )


def require_whole_ranges(model: Captured) -> None:
    """Refuse a `--dynamic` range that starts at 1 and does not hold there."""
    if model.ranges and (wrong_groups := wrong_at_size_one(model)):
        raise size_one_error(model, wrong_groups[0])
