"""A program with the inputs to try it on, and eager's answers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opcarve.capture.calls import bodies, is_random, op_name, overwritten_nodes, written_nodes
from opcarve.capture.factory import failure
from opcarve.capture.signature import user_inputs, user_outputs, weights
from opcarve.compare import RTOL, as_array, compare, dtype_name, typical_magnitude
from opcarve.errors import InputError
from opcarve.torch_private.graphs import pytree

Leaves = list[Any]


def copied(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


def is_uninitialised(node: Node) -> bool:
    return op_name(node.target).startswith(("aten::empty", "aten::new_empty"))


def _inner_nodes(module: GraphModule) -> Iterator[Node]:
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes


def _own_rtol(node: Node) -> float:
    """The tolerance of the coarsest arithmetic in a call; infinite for one that draws random numbers."""
    nodes = [node, *(inner for body in bodies(node) for inner in _inner_nodes(body))]
    if any(map(is_random, nodes)):
        return math.inf
    values = pytree.tree_leaves([each.meta.get("val") for each in nodes])
    return max((RTOL.get(dtype_name(value), 0) for value in values if isinstance(value, torch.Tensor)), default=0)


def _tolerances(program: ExportedProgram) -> dict[Node, float]:
    """A value is no more precise than the coarsest step that led to it, whatever it was cast to afterwards."""
    found: dict[Node, float] = {}
    for node in program.graph.nodes:
        found[node] = max([_own_rtol(node), *(found[source] for source in node.all_input_nodes)])
        written = written_nodes(node)
        while written:  # What is written through a view reaches the tensor behind it.
            target = written.pop()
            found[target] = max(found[target], found[node])
            if getattr(target.target, "is_view", False):
                written.append(target.all_input_nodes[0])
    return found


@dataclass(frozen=True, eq=False)
class SampledProgram:
    program: ExportedProgram
    samples: Sequence[Leaves]
    """The leaves of the example inputs, then of inputs of other sizes where axes are dynamic."""
    reference: Callable[..., Any]
    """What runs in eager PyTorch."""
    module: torch.nn.Module | None = None
    """The user's own module, for a tool that traces it."""
    rtol: float | None = None
    atol: float | None = None

    @contextmanager
    def inputs(self, sample: int = 0) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Arguments that a run may modify. The model's state is put back afterwards."""
        overwritten = overwritten_nodes(self.program.graph_module)
        state = [
            value
            for node, value in weights(self.program).items()
            if isinstance(value, torch.Tensor) and (node in overwritten or not isinstance(value, torch.nn.Parameter))
        ]
        saved = copied(state)
        try:
            with torch.no_grad():
                yield pytree.tree_unflatten(copied(self.samples[sample]), self.program.call_spec.in_spec)
        finally:
            for tensor, before in zip(state, saved, strict=True):
                if not torch.equal(tensor, before):
                    tensor.data.copy_(before)

    def run_eagerly(self, function: Callable[..., Any], sample: int) -> Leaves:
        """The computed outputs of the reference or of a module like it."""
        with self.inputs(sample) as (args, kwargs):
            return copied(self.computed(pytree.tree_leaves(function(*args, **kwargs))))  # type: ignore[no-any-return]

    def computed(self, leaves: Sequence[Any]) -> Leaves:
        """Those leaves of a result that are not constants of the program, such as None."""
        return [leaf for leaf, node in zip(leaves, user_outputs(self.program), strict=True) if isinstance(node, Node)]

    def variable(self, leaves: Sequence[Any]) -> Leaves:
        """Those leaves of the inputs that export did not fix."""
        kinds = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
        pairs = zip(leaves, user_inputs(self.program), strict=True)
        return [leaf for leaf, node in pairs if isinstance(node.meta.get("val"), kinds)]

    @cached_property
    def expected(self) -> dict[int, Leaves]:
        """Eager's outputs by sample. A made-up size that the model itself refuses is left out."""
        found = {}
        for sample in range(len(self.samples)):
            try:
                found[sample] = self.run_eagerly(self.reference, sample)
            except Exception as error:
                if sample == 0:
                    raise eager_failure(error) from error
        return found

    @cached_property
    def _output_tolerances(self) -> list[float]:
        tolerances = _tolerances(self.program)
        outputs = self.computed(user_outputs(self.program))
        return [math.inf if is_uninitialised(node) and len(node.users) == 1 else tolerances[node] for node in outputs]

    @property
    def unrepeatable(self) -> bool:
        """Whether some output is random, so that only its shape and dtype can be compared."""
        return math.inf in self._output_tolerances

    def mismatch(self, run: Callable[[Leaves], Sequence[Any]]) -> str | None:
        """How a runtime's outputs differ from eager's, or None."""
        for sample, expected in self.expected.items():
            if problem := self.difference(run(copied(self.samples[sample])), expected):
                shapes = ("x".join(map(str, leaf.shape)) for leaf in self.samples[sample] if hasattr(leaf, "shape"))
                return f"on inputs of size {', '.join(shapes)}, {problem}" if sample else problem
        return None

    def difference(self, actual: Sequence[Any], expected: Leaves) -> str | None:
        if len(actual) != len(expected):
            return f"{len(actual)} outputs, but eager gives {len(expected)}"
        for place, outputs in enumerate(zip(actual, expected, self._output_tolerances, strict=True)):
            if problem := self._output_difference(*outputs):
                return f"output {place}: {problem}" if len(expected) > 1 else problem
        return None

    def _output_difference(self, actual: Any, expected: Any, rtol: float) -> str | None:
        if not isinstance(expected, torch.Tensor):  # Runtimes differ in how they box a number.
            actual, expected = (torch.as_tensor(each, dtype=torch.float64).flatten() for each in (actual, expected))
        if actual.dtype != expected.dtype:
            return f"dtype {dtype_name(actual)}, but eager gives {dtype_name(expected)}"
        if rtol == math.inf:
            return compare(torch.zeros_like(actual), torch.zeros_like(expected)).problem
        rtol = max(rtol, RTOL["float64"]) if self.rtol is None else self.rtol
        if expected.is_floating_point() and dtype_name(expected) not in RTOL:
            actual, expected = actual.float(), expected.float()
        inexact = expected.is_floating_point() or expected.is_complex()
        atol = rtol * typical_magnitude(as_array(expected)) if inexact and self.atol is None else self.atol
        return compare(actual, expected, rtol=rtol, atol=atol).problem


def eager_failure(error: Exception) -> InputError:
    return InputError(f"the model fails in eager PyTorch: {failure(error)}; give example inputs that it accepts")
