"""This module runs a model in eager PyTorch on a sequence of samples, carrying its state from one to the next."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opcarve.capture.eager.failures import failure
from opcarve.capture.eager.index_checks import checking_indices
from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.state.containers import StateContainer
from opcarve.common.scratch import Scratch
from opcarve.common.torch_private.graphs import pytree
from opcarve.errors import InputError
from opcarve.reference.samples import Inputs, Sample
from opcarve.reference.snapshot import save_state

MAX_RESULT_BYTES = 2 << 30
"""Once the results pass this size, the rest of the user's samples are skipped."""

NamedOutputs = dict[str, Any]
"""These are the results of one call by name: its outputs, and the inputs that it wrote to."""
RunResult = NamedOutputs | str
"""This is what a runtime computed from one sample, or the reason why it failed."""
RngScope = Callable[[], AbstractContextManager[object]]
"""A scope is entered around one call, and decides the random numbers that the call draws."""


@dataclass(frozen=True, kw_only=True)
class NodeHooks:
    """Hooks change what the nodes of an exported program take and give, as a build's quantisation does."""

    applies_to: Callable[[Node], bool]
    """This tells the nodes that the hooks may change from the many that they leave alone."""
    arguments: Callable[[Node, list[Any]], list[Any]]
    """This changes the leaves of a node's arguments before the node runs."""
    result: Callable[[Node, Sequence[Any], Any], Any]
    """This changes a node's result, and is given its positional arguments too."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ReferenceEntry:
    """This record holds what the reference needs of one entry of a model."""

    program: ExportedProgram
    eager: torch.nn.Module
    python_state: Sequence[StateContainer]
    """The Python objects that a call of `eager` changes, from the notes of its captures."""
    outputs: Sequence[str | None]
    """A name for every leaf of the result, or None for one that is not compared."""
    written: Sequence[str] = ()
    """The inputs that it writes to, which are compared too."""
    variants: Mapping[ExportedProgram, Callable[[Inputs], bool]] = field(default_factory=dict)
    """The exports for sizes at which `program` does not hold, each with a test of whether it serves some inputs."""

    @property
    def programs(self) -> list[ExportedProgram]:
        return [self.program, *self.variants]

    def with_programs(self, replacements: Mapping[ExportedProgram, ExportedProgram]) -> "ReferenceEntry":
        """Return the entry with every program replaced, as by its decomposition."""
        variants = {replacements[program]: serves for program, serves in self.variants.items()}
        return replace(self, program=replacements[self.program], variants=variants)

    def program_for(self, inputs: Inputs) -> ExportedProgram:
        """Return the program that serves inputs of these sizes."""
        return next((program for program, serves in self.variants.items() if serves(inputs)), self.program)

    def call(self, function: Callable[[list[Any]], Sequence[Any]], inputs: Inputs) -> NamedOutputs:
        """Call a function on a copy of the inputs' leaves, and name the leaves that it returns or writes."""
        inputs = clone_tensors(inputs)
        with torch.no_grad(), checking_indices(self.program):
            return self.named_results(function(list(inputs.values())), inputs)

    def named_results(self, leaves: Sequence[Any], inputs: Inputs) -> NamedOutputs:
        """Name the leaves of a call's result, and those of its `inputs` that it wrote to."""
        outputs = {name: leaf for name, leaf in zip(self.outputs, leaves, strict=True) if name is not None}
        results: NamedOutputs = clone_tensors(outputs)
        return results | {name: inputs[name] for name in self.written}

    def run_eagerly(self, leaves: list[Any]) -> list[Any]:
        """Call the eager module on the leaves of its arguments, and return the leaves of its result."""
        args, kwargs = pytree.tree_unflatten(leaves, self.program.call_spec.in_spec)
        results: list[Any] = pytree.tree_leaves(self.eager(*args, **kwargs))
        return results


@dataclass(frozen=True, eq=False, kw_only=True)
class ReferenceResult:
    """This record holds what eager computed from one sample."""

    sample: Sample
    values: NamedOutputs


@contextmanager
def _attention_fast_path(enabled: bool) -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(enabled)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@dataclass(frozen=True)
class EagerReference:
    """The reference runs the entries of a model in eager PyTorch, and leaves the model as it was."""

    entries: Mapping[str, ReferenceEntry]
    fast_path: bool = False
    """Whether torch's own transformer layers may take their fast path for inference.

    Export never takes it, nor does eager while it records gradients. On it, `nn.TransformerEncoder` gives zeros at
    padded positions.
    """
    make_hooks: Callable[[], NodeHooks] | None = None
    """This returns the hooks for one pass of the exported programs. Eager never has any."""
    make_rng_scope: Callable[[], RngScope] = lambda: nullcontext
    """This returns the scope of random numbers for one pass from the model's initial state."""
    memory_bytes: float = math.inf
    """Past this size, the results of one pass are kept in a temporary file."""
    unlifted: dict[ExportedProgram, GraphModule] = field(default_factory=dict)
    """The module that runs each exported program, which is slow to make."""

    def save_state(self) -> Callable[[], None]:
        """Save the state of every entry, and return the function that restores it."""
        entries = self.entries.values()
        models = [(program, entry.eager) for entry in entries for program in entry.programs]
        return save_state(models, [container for entry in entries for container in entry.python_state])

    def run(self, samples: Iterable[Sequence[Sample]]) -> tuple[list[ReferenceResult], list[str]]:
        """Return eager's results from the model's initial state on, and a line for every sample that was skipped.

        A sample comes as a list of candidates, of which the first that eager accepts is used. Synthetic values that
        eager refuses say nothing about a runtime; an example or a user's sample that it refuses raises InputError.
        """
        results: list[ReferenceResult] = []
        skipped = []
        result_bytes = 0
        scratch = Scratch(self.memory_bytes)
        rng_scope = self.make_rng_scope()
        restore = self.save_state()
        try:
            with _attention_fast_path(self.fast_path):
                for candidates in samples:
                    if result_bytes > MAX_RESULT_BYTES and candidates[0].origin == "user":
                        limit = f"{MAX_RESULT_BYTES >> 30} GiB"
                        skipped.append(f"{candidates[0]} and those after it: the answers before it fill {limit}")
                        break
                    result = self._run_first_accepted(candidates, rng_scope)
                    if isinstance(result, str):
                        skipped.append(result)
                    else:
                        results.append(replace(result, values=scratch.spill_all(result.values)))
                        result_bytes += sum(value.nbytes for value in result.values.values() if torch.is_tensor(value))
        finally:
            restore()
        return results, skipped

    def _run_first_accepted(self, candidates: Sequence[Sample], rng_scope: RngScope) -> ReferenceResult | str:
        """Return the result of the first candidate that eager accepts, or why it refuses the last."""
        if candidates[0].origin != "synthetic":
            return self._run_or_refuse(candidates[0], rng_scope)
        restore = self.save_state()
        for sample in candidates:
            try:
                return self._run_sample(sample, rng_scope)
            except Exception as error:
                restore()
                cause = failure(error)
        return f"{sample}, which eager refuses: {cause}"

    def _run_or_refuse(self, sample: Sample, rng_scope: RngScope) -> ReferenceResult:
        try:
            return self._run_sample(sample, rng_scope)
        except InputError:
            raise
        except Exception as error:
            remedy = "correct the examples" if sample.origin == "example" else "correct it, or leave it out"
            raise InputError(f"the model fails in eager PyTorch on {sample}: {failure(error)}; {remedy}") from error

    def _run_sample(self, sample: Sample, rng_scope: RngScope) -> ReferenceResult:
        entry = self.entries[sample.entry]
        with rng_scope():
            return ReferenceResult(sample=sample, values=entry.call(entry.run_eagerly, sample.inputs))
