"""What eager PyTorch answers to a sequence of samples, with the model's state carried from each to the next."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opcarve.capture.eager.failures import failure
from opcarve.capture.eager.index_checks import checking_indices
from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.state.containers import StateContainer
from opcarve.common.torch_private.graphs import pytree
from opcarve.errors import InputError
from opcarve.reference.samples import Inputs, Sample
from opcarve.reference.snapshot import save_state

MAX_ANSWER_BYTES = 2 << 30
"""Answers are kept in memory. Once they pass this, the rest of the user's samples are skipped."""

NamedOutputs = dict[str, Any]
"""The results of one call by name: its outputs, and the inputs that it wrote to."""
RunResult = NamedOutputs | str
"""What a runtime made of one sample, or why it failed."""
AroundCall = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True, kw_only=True)
class NodeHooks:
    arguments: Callable[[Node, list[Any]], list[Any]]
    """Changes the leaves of a node's arguments before the node runs."""
    result: Callable[[Node, Sequence[Any], Any], Any]
    """Changes its result, given its positional arguments too."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ReferenceEntry:
    """One entry of a model, as the oracle needs it."""

    program: ExportedProgram
    eager: torch.nn.Module
    python_state: Sequence[StateContainer]
    outputs: Sequence[str | None]
    """A name for each leaf of the result, and None for one that is not compared."""
    written: Sequence[str] = ()
    """The inputs that it writes to, which are compared too."""
    variants: Mapping[ExportedProgram, Callable[[Inputs], bool]] = field(default_factory=dict)
    """Exports for sizes at which `program` does not hold, each with whether it holds for some inputs."""

    @property
    def programs(self) -> list[ExportedProgram]:
        return [self.program, *self.variants]

    def with_programs(self, others: Mapping[ExportedProgram, ExportedProgram]) -> "ReferenceEntry":
        variants = {others[program]: serves for program, serves in self.variants.items()}
        return replace(self, program=others[self.program], variants=variants)

    def program_for(self, inputs: Inputs) -> ExportedProgram:
        return next((program for program, serves in self.variants.items() if serves(inputs)), self.program)

    def values(self, inputs: Inputs, run: Callable[[list[Any]], Sequence[Any]]) -> NamedOutputs:
        """Give `run` a copy of the inputs' leaves, and name the leaves that it returns."""
        own = clone_tensors(inputs)
        with torch.no_grad(), checking_indices(self.program):
            leaves = run(list(own.values()))
        named = {name: leaf for name, leaf in zip(self.outputs, leaves, strict=True) if name is not None}
        values: NamedOutputs = clone_tensors(named | {name: own[name] for name in self.written})
        return values

    def run_eagerly(self, leaves: list[Any]) -> list[Any]:
        args, kwargs = pytree.tree_unflatten(leaves, self.program.call_spec.in_spec)
        results: list[Any] = pytree.tree_leaves(self.eager(*args, **kwargs))
        return results


@dataclass(frozen=True, eq=False, kw_only=True)
class ReferenceResult:
    sample: Sample
    values: NamedOutputs


@contextmanager
def _attention_fast_path(enabled: bool) -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(enabled)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@dataclass(frozen=True)
class EagerReference:
    entries: Mapping[str, ReferenceEntry]
    """By entry."""
    fast_path: bool = False
    """Whether torch's own transformer layers may take their shortcut for inference.

    Export never takes it, nor does eager while it records gradients. On it, `nn.TransformerEncoder` gives zeros at
    padded positions.
    """
    make_hooks: Callable[[], NodeHooks] | None = None
    """Gives the alteration for one pass of the exported programs. Eager is never altered."""
    make_rng_scope: Callable[[], AroundCall] = lambda: nullcontext
    """For one pass from the model's first state, gives what decides the random numbers of each call."""

    def save_state(self) -> Callable[[], None]:
        return save_state(
            [(program, each.eager) for each in self.entries.values() for program in each.programs],
            [state for each in self.entries.values() for state in each.python_state],
        )

    def _answer(self, sample: Sample, draws: AroundCall) -> ReferenceResult:
        subject = self.entries[sample.entry]
        with draws():
            return ReferenceResult(sample=sample, values=subject.values(sample.inputs, subject.run_eagerly))

    def _required(self, sample: Sample, draws: AroundCall) -> ReferenceResult:
        try:
            return self._answer(sample, draws)
        except InputError:
            raise
        except Exception as error:
            remedy = "correct the examples" if sample.origin == "example" else "correct it, or leave it out"
            raise InputError(f"the model fails in eager PyTorch on {sample}: {failure(error)}; {remedy}") from error

    def _first_accepted(self, candidates: Sequence[Sample], draws: AroundCall) -> ReferenceResult | str:
        if candidates[0].origin != "synthetic":
            return self._required(candidates[0], draws)
        restore = self.save_state()
        for sample in candidates:
            try:
                return self._answer(sample, draws)
            except Exception as error:
                restore()
                cause = failure(error)
        return f"{sample}, which eager refuses: {cause}"

    def run(self, samples: Iterable[Sequence[Sample]]) -> tuple[list[ReferenceResult], list[str]]:
        """Eager's answers, from the model's first state on, and a line for each sample that was skipped.

        Each sample is a list of candidates, of which the first that eager accepts is used. Invented values that eager
        refuses say nothing about a runtime; an example or a sample of the user's that it refuses raises InputError.
        """
        answers: list[ReferenceResult] = []
        skipped, held, draws = [], 0, self.make_rng_scope()
        restore = self.save_state()
        try:
            with _attention_fast_path(self.fast_path):
                for candidates in samples:
                    if held > MAX_ANSWER_BYTES and candidates[0].origin == "user":
                        limit = f"{MAX_ANSWER_BYTES >> 30} GiB"
                        skipped.append(f"{candidates[0]} and those after it: the answers before it fill {limit}")
                        break
                    found = self._first_accepted(candidates, draws)
                    if isinstance(found, str):
                        skipped.append(found)
                    else:
                        answers.append(found)
                        held += sum(value.nbytes for value in found.values.values() if torch.is_tensor(value))
        finally:
            restore()
        return answers, skipped
