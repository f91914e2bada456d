"""Checks the sizes of a call's inputs against what tracing assumed of them."""

import re
from collections.abc import Sequence
from typing import Any

from opcarve.capture.eager.failures import readable_guard
from opcarve.capture.export.size_one import size_one_error, wrong_at_size_one
from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.model import Captured
from opcarve.common.torch_private.programs import size_checker

_GUARD_FAILED = "Guard failed: "
_INPUT_IN_GUARD = re.compile(r"(?<![\w.'])(\w+)(?=(\[[^]]*\]|\.\w+)*\.size\()")
"""It matches `x` in `x.size()` and in `x[0].mask.size()`."""


class TracedSizes:
    """This holds what a program assumes of its inputs' sizes. `or_untried` is as for `wrong_at_size_one`."""

    def __init__(self, captured: Captured, *, or_untried: bool = False) -> None:
        nodes = user_inputs(captured.program)
        self._names = list(captured.inputs)
        self._names_by_placeholder = {node.name: name for node, name in zip(nodes, self._names, strict=True)}
        self._check_guards = size_checker(captured.program, nodes)
        self._dynamic_axes = list(captured.ranges)
        self._size_one_problems = [
            (axes, str(size_one_error(captured, axes))) for axes in wrong_at_size_one(captured, or_untried=or_untried)
        ]

    def refusal(self, leaves: Sequence[Any]) -> str | None:
        """Return why the program does not hold at the sizes of these inputs, or None if it does."""
        inputs = dict(zip(self._names, leaves, strict=True))
        for name, axis in self._dynamic_axes:
            if inputs[name].shape[axis] == 0:
                return f"the model was not traced for an empty axis {axis} of {name}; resize the inputs"
        for axes, problem in self._size_one_problems:
            if all(inputs[name].shape[axis] == 1 for name, axis in axes):
                return problem
        try:
            self._check_guards(leaves)
        except (RuntimeError, AssertionError) as error:
            return f"{self._with_input_names(str(error))}; resize the inputs, or compile the module and not its program"
        return None

    def _with_input_names(self, message: str) -> str:
        """Restate torch's message. It writes a guard's inputs without their `L`, and otherwise names placeholders."""
        if message.startswith(_GUARD_FAILED):
            guard = _INPUT_IN_GUARD.sub(r"L['\1']", message.removeprefix(_GUARD_FAILED))
            return f"the model was traced for sizes where {readable_guard(guard)}"
        message = re.sub(r"\*args\.(\w+)", lambda match: self._names_by_placeholder[match[1]], message)
        return f"the model was not exported for these sizes: {message}"
