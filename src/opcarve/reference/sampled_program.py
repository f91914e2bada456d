"""This module is the reference as `check` and its handlers use it: a program, its inputs, and eager's results."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opcarve.capture.eager.runs import clone_tensors, perturbed
from opcarve.capture.graph.recording import is_uninitialised
from opcarve.capture.graph.signature import changed_placeholders, state_of, user_inputs, user_outputs
from opcarve.capture.sizes import shape_text
from opcarve.capture.state.containers import StateContainer
from opcarve.common.compare import RTOL, compare, dtype_name
from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.common.torch_private.graphs import pytree
from opcarve.reference.comparison import Comparator
from opcarve.reference.eager import EagerReference, ReferenceEntry, ReferenceResult
from opcarve.reference.samples import EXAMPLES, Origin, Sample
from opcarve.reference.tolerance import Tolerance, default_tolerance, rtol_by_node

Leaves = list[Any]
Runtime = Callable[[Leaves], Sequence[Any]]
"""A runtime takes the leaves of the inputs, and returns the computed outputs."""


def _input_name(index: int) -> str:
    return f"input {index}"


def _as_sample(leaves: Leaves, origin: Origin) -> Sample:
    return Sample(inputs={_input_name(index): leaf for index, leaf in enumerate(leaves)}, origin=origin, label=EXAMPLES)


def _tensor_dtypes(leaves: Sequence[Any]) -> list[str]:
    return [dtype_name(leaf) for leaf in leaves if torch.is_tensor(leaf)]


@dataclass(frozen=True, eq=False)
class SampledProgram:
    """A sampled program holds a model or an excerpt of one, with the inputs on which to compare a runtime with it."""

    program: ExportedProgram
    samples: Sequence[Leaves]
    """The leaves of the example inputs, and then of inputs of other sizes where axes are dynamic."""
    reference: torch.nn.Module
    """The module that runs in eager PyTorch."""
    module: torch.nn.Module | None = None
    """The user's own module, for a tool that traces it."""
    rtol: float | None = None
    atol: float | None = None
    is_whole: bool = False
    """Whether it is the user's model. What an excerpt writes in place matters only inside its model."""
    python_state: Sequence[StateContainer] = ()
    """The Python objects that a call of the user's module changes, from the notes of its capture."""

    @contextmanager
    def inputs(self, sample: int = 0) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Yield arguments that a run may modify, and restore the model's state afterwards."""
        restore = self._eager_reference(self.reference).save_state()
        try:
            with torch.no_grad():
                yield pytree.tree_unflatten(clone_tensors(self.samples[sample]), self.program.call_spec.in_spec)
        finally:
            restore()

    def run_eagerly(self, module: torch.nn.Module, sample: int) -> Leaves:
        """Return the computed outputs of the reference, or of a module like it, or none if it refuses the sample."""
        result = self._run_sample(module, sample)
        return list(result.values.values()) if result else []

    def computed(self, leaves: Sequence[Any]) -> Leaves:
        """Return those leaves of a result that are not constants of the program, such as None."""
        return [leaf for leaf, node in zip(leaves, user_outputs(self.program), strict=True) if isinstance(node, Node)]

    def variable(self, leaves: Sequence[Any]) -> Leaves:
        """Return those leaves of the inputs that export did not fix."""
        variable_types = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
        pairs = zip(leaves, user_inputs(self.program), strict=True)
        return [leaf for leaf, node in pairs if isinstance(node.meta.get("val"), variable_types)]

    @cached_property
    def expected(self) -> dict[int, Leaves]:
        """Return eager's outputs by sample. A synthetic size that the model itself refuses is left out."""
        return {sample: list(result.values.values()) for sample, result in self._eager_results.items()}

    @property
    def unrepeatable(self) -> bool:
        """Return whether some output is random, so that only its shape and dtype can be compared."""
        return math.inf in self._output_rtols

    @cached_property
    def written_inputs(self) -> list[int]:
        """Return the indices of the input leaves that a call writes to."""
        changed = changed_placeholders(self.program) if self.is_whole else set()
        return [index for index, node in enumerate(user_inputs(self.program)) if node in changed]

    def mismatch(self, run: Runtime) -> str | None:
        """Return how a runtime's outputs differ from eager's, or None."""
        for sample, expected in self.expected.items():
            actual = run(clone_tensors(self.samples[sample]))
            problem = self.difference(actual, expected)
            if problem and not self._only_rounds(actual, sample):
                shapes = (shape_text(leaf.shape) for leaf in self.samples[sample] if hasattr(leaf, "shape"))
                return f"on inputs of size {', '.join(shapes)}, {problem}" if sample else problem
        return None

    def mismatch_in_turn(self, start: Callable[[], Runtime]) -> str | None:
        """Return how a runtime that keeps state differs from eager over several calls, or None.

        `start` returns the runtime in its initial state. The inputs that a call writes to are compared too.
        """
        if not self.is_whole or not (self.written_inputs or state_of(self.program)):
            return None
        written = [_input_name(index) for index in self.written_inputs]
        results, _ = self._eager_reference(self.reference, written).run(self._sequence_of_calls())
        run = start()
        for number, result in enumerate(results, 1):
            leaves = clone_tensors(list(result.sample.inputs.values()))
            expected = [value for name, value in result.values.items() if name not in written]
            if problem := self.difference(run(leaves), expected):
                return f"in call {number} of the same model, {problem}"
            for index, name in zip(self.written_inputs, written, strict=True):
                if problem := self._output_difference(leaves[index], result.values[name], RTOL["float16"]):
                    return f"in what the model writes to its input {user_inputs(self.program)[index].name}, {problem}"
        return None

    def difference(self, actual: Sequence[Any], expected: Leaves) -> str | None:
        """Return how the computed outputs of one call differ from those expected, or None."""
        if len(actual) != len(expected):
            return f"{len(actual)} outputs, but eager gives {len(expected)}"
        for index, (value, eager_value, rtol) in enumerate(zip(actual, expected, self._output_rtols, strict=True)):
            if problem := self._output_difference(value, eager_value, rtol):
                return f"output {index}: {problem}" if len(expected) > 1 else problem
        return None

    def _eager_reference(self, module: torch.nn.Module, written: Sequence[str] = ()) -> EagerReference:
        names = [
            f"output {index}" if isinstance(node, Node) else None
            for index, node in enumerate(user_outputs(self.program))
        ]
        entry = ReferenceEntry(
            program=self.program, eager=module, python_state=self.python_state, outputs=names, written=written
        )
        return EagerReference({UNNAMED_ENTRY: entry})

    def _run_sample(self, module: torch.nn.Module, sample: int) -> ReferenceResult | None:
        """Run one sample from the model's initial state. Return None if it is synthetic and eager refuses it."""
        candidate = _as_sample(self.samples[sample], "synthetic" if sample else "example")
        results, _ = self._eager_reference(module).run([[candidate]])
        return results[0] if results else None

    def _sequence_of_calls(self) -> list[list[Sample]]:
        """Return the examples, larger values, smaller values, and the examples again."""
        examples = self.samples[0]
        arguments = pytree.tree_unflatten(examples, self.program.call_spec.in_spec)
        larger, smaller = (pytree.tree_leaves(perturbed(arguments, sign, integers=False)) for sign in (1, -1))
        return [[_as_sample(leaves, "synthetic")] for leaves in (examples, larger, smaller, examples)]

    @cached_property
    def _eager_results(self) -> dict[int, ReferenceResult]:
        results = {sample: self._run_sample(self.reference, sample) for sample in range(len(self.samples))}
        return {sample: result for sample, result in results.items() if result}

    @cached_property
    def _output_rtols(self) -> list[float]:
        """Return the tolerance of every computed output. It is infinite for random or uninitialised values."""
        rtols = rtol_by_node(self.program.graph)
        outputs = self.computed(user_outputs(self.program))
        return [math.inf if is_uninitialised(node) and len(node.users) == 1 else rtols[node] for node in outputs]

    def _only_rounds(self, actual: Sequence[Any], sample: int) -> bool:
        """Return whether outputs that miss the tolerance are about as near to a run in float64 as eager's."""
        result = self._eager_results[sample]
        dtypes = _tensor_dtypes(actual)
        if len(actual) != len(result.values) or dtypes != _tensor_dtypes(self.expected[sample]):
            return False
        if any("float8" in dtype for dtype in dtypes):
            return False
        tolerance = Tolerance(rtol=self.rtol, atol=self.atol)
        comparator = Comparator(self._eager_reference(self.reference), [result], tolerance)
        return comparator.compare([dict(zip(result.values, actual, strict=True))]).fault is None

    def _output_difference(self, actual: Any, expected: Any, rtol: float) -> str | None:
        if not isinstance(expected, torch.Tensor):  # Runtimes differ in how they box a number.
            actual = torch.as_tensor(actual, dtype=torch.float64).flatten()
            expected = torch.as_tensor(expected, dtype=torch.float64).flatten()
        if actual.dtype != expected.dtype:
            return f"dtype {dtype_name(actual)}, but eager gives {dtype_name(expected)}"
        if rtol == math.inf:  # Only the shapes can be compared.
            return compare(torch.zeros_like(actual), torch.zeros_like(expected)).problem
        rtol = max(rtol, RTOL["float64"]) if self.rtol is None else self.rtol
        if expected.is_floating_point() and dtype_name(expected) not in RTOL:
            actual, expected = actual.float(), expected.float()
        atol = default_tolerance([expected], rtol).atol if self.atol is None else self.atol
        return compare(actual, expected, rtol=rtol, atol=atol).problem
