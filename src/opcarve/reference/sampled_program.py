"""A program with the inputs to try it on, and eager's answers: the oracle as `check` and its handlers use it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opcarve.capture.eager.runs import clone_tensors, perturbed
from opcarve.capture.graph.recording import is_uninitialised
from opcarve.capture.graph.signature import changed_placeholders, state_of, user_inputs, user_outputs
from opcarve.capture.state.containers import StateContainer
from opcarve.common.compare import RTOL, compare, dtype_name
from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.common.torch_private.graphs import pytree
from opcarve.reference.comparison import Comparator
from opcarve.reference.eager import EagerReference, ReferenceEntry, ReferenceResult
from opcarve.reference.samples import EXAMPLES, Sample
from opcarve.reference.tolerance import Tolerance, default_tolerance, rtol_by_node

Leaves = list[Any]


@dataclass(frozen=True, eq=False)
class SampledProgram:
    program: ExportedProgram
    samples: Sequence[Leaves]
    """The leaves of the example inputs, then of inputs of other sizes where axes are dynamic."""
    reference: torch.nn.Module
    """What runs in eager PyTorch."""
    module: torch.nn.Module | None = None
    """The user's own module, for a tool that traces it."""
    rtol: float | None = None
    atol: float | None = None
    is_whole: bool = False
    """It is the user's model. What a part of one writes in place is the business of that model alone."""
    python_state: Sequence[StateContainer] = ()

    def _oracle(self, eager: torch.nn.Module) -> EagerReference:
        names = [
            str(place) if isinstance(node, Node) else None for place, node in enumerate(user_outputs(self.program))
        ]
        return EagerReference(
            {
                UNNAMED_ENTRY: ReferenceEntry(
                    program=self.program, eager=eager, python_state=self.python_state, outputs=names
                )
            }
        )

    def _answers(self, eager: torch.nn.Module, sample: int) -> list[ReferenceResult]:
        """The answer to one sample from the model's first state, or none if eager refuses that made-up size."""
        inputs = {str(place): leaf for place, leaf in enumerate(self.samples[sample])}
        asked = Sample(inputs=inputs, origin="synthetic" if sample else "example", label=EXAMPLES)
        return self._oracle(eager).run([[asked]])[0]

    @contextmanager
    def inputs(self, sample: int = 0) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Arguments that a run may modify. The model's state is put back afterwards."""
        restore = self._oracle(self.reference).save_state()
        try:
            with torch.no_grad():
                yield pytree.tree_unflatten(clone_tensors(self.samples[sample]), self.program.call_spec.in_spec)
        finally:
            restore()

    def run_eagerly(self, module: torch.nn.Module, sample: int) -> Leaves:
        """The computed outputs of the reference or of a module like it."""
        return [value for answer in self._answers(module, sample) for value in answer.values.values()]

    def computed(self, leaves: Sequence[Any]) -> Leaves:
        """Those leaves of a result that are not constants of the program, such as None."""
        return [leaf for leaf, node in zip(leaves, user_outputs(self.program), strict=True) if isinstance(node, Node)]

    def variable(self, leaves: Sequence[Any]) -> Leaves:
        """Those leaves of the inputs that export did not fix."""
        kinds = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
        pairs = zip(leaves, user_inputs(self.program), strict=True)
        return [leaf for leaf, node in pairs if isinstance(node.meta.get("val"), kinds)]

    @cached_property
    def _expected(self) -> dict[int, ReferenceResult]:
        places = range(len(self.samples))
        return {sample: answer for sample in places for answer in self._answers(self.reference, sample)}

    @cached_property
    def expected(self) -> dict[int, Leaves]:
        """Eager's outputs by sample. A made-up size that the model itself refuses is left out."""
        return {sample: list(answer.values.values()) for sample, answer in self._expected.items()}

    @cached_property
    def _output_tolerances(self) -> list[float]:
        tolerances = rtol_by_node(self.program.graph)
        outputs = self.computed(user_outputs(self.program))
        return [math.inf if is_uninitialised(node) and len(node.users) == 1 else tolerances[node] for node in outputs]

    @property
    def unrepeatable(self) -> bool:
        """Whether some output is random, so that only its shape and dtype can be compared."""
        return math.inf in self._output_tolerances

    def mismatch(self, run: Callable[[Leaves], Sequence[Any]]) -> str | None:
        """How a runtime's outputs differ from eager's, or None."""
        for sample, expected in self.expected.items():
            actual = run(clone_tensors(self.samples[sample]))
            if (problem := self.difference(actual, expected)) and not self._only_rounds(actual, sample):
                shapes = ("x".join(map(str, leaf.shape)) for leaf in self.samples[sample] if hasattr(leaf, "shape"))
                return f"on inputs of size {', '.join(shapes)}, {problem}" if sample else problem
        return None

    @cached_property
    def written_inputs(self) -> list[int]:
        """The places of the leaves that a call writes to."""
        changed = changed_placeholders(self.program) if self.is_whole else set()
        return [place for place, node in enumerate(user_inputs(self.program)) if node in changed]

    def mismatch_in_turn(self, start: Callable[[], Callable[[Leaves], Sequence[Any]]]) -> str | None:
        """How a runtime that keeps state differs from eager over several calls, in outputs or in what they write."""
        if not self.is_whole or not (self.written_inputs or state_of(self.program)):
            return None
        examples = pytree.tree_unflatten(self.samples[0], self.program.call_spec.in_spec)
        others = [pytree.tree_leaves(perturbed(examples, direction, integers=False)) for direction in (1, -1)]
        calls = [
            [Sample(inputs={str(n): leaf for n, leaf in enumerate(leaves)}, origin="synthetic", label=EXAMPLES)]
            for leaves in (self.samples[0], *others, self.samples[0])
        ]
        written = [str(place) for place in self.written_inputs]
        subject = self._oracle(self.reference).entries[UNNAMED_ENTRY]
        outputs = [name and f"output {name}" for name in subject.outputs]
        answers, _ = EagerReference({UNNAMED_ENTRY: replace(subject, outputs=outputs, written=written)}).run(calls)
        run = start()
        for number, answer in enumerate(answers, 1):
            leaves = clone_tensors(list(answer.sample.inputs.values()))
            expected = [value for name, value in answer.values.items() if name not in written]
            if problem := self.difference(run(leaves), expected):
                return f"in call {number} of the same model, {problem}"
            for place, name in zip(self.written_inputs, written, strict=True):
                if problem := self._output_difference(leaves[place], answer.values[name], RTOL["float16"]):
                    return f"in what the model writes to its input {user_inputs(self.program)[place].name}, {problem}"
        return None

    def _only_rounds(self, actual: Sequence[Any], sample: int) -> bool:
        """Whether outputs that miss the tolerance are right by the rule of float64."""
        answer = self._expected[sample]
        dtypes = [
            [dtype_name(each) for each in leaves if torch.is_tensor(each)] for leaves in (actual, self.expected[sample])
        ]
        if len(actual) != len(answer.values) or dtypes[0] != dtypes[1] or any("float8" in each for each in dtypes[0]):
            return False
        judge = Comparator(self._oracle(self.reference), [answer], Tolerance(rtol=self.rtol, atol=self.atol))
        return judge.compare([dict(zip(answer.values, actual, strict=True))]).fault is None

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
        atol = default_tolerance([expected], rtol).atol if self.atol is None else self.atol
        return compare(actual, expected, rtol=rtol, atol=atol).problem
