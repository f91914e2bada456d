"""Compares a compiled graph's first result with eager PyTorch's."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from opcarve.capture.eager.failures import failure
from opcarve.capture.eager.layouts import is_dense_tensor, is_strided
from opcarve.capture.eager.model import path_name, unique
from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.graph.signature import user_outputs
from opcarve.capture.model import Captured
from opcarve.capture.state.containers import Snapshot, StateContainer, TensorContents
from opcarve.capture.state.reachable import reachable_containers
from opcarve.common.compare import RTOL, dtype_name
from opcarve.common.records.build import Verification
from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.common.torch_private.graphs import pytree
from opcarve.errors import InputError, VerificationError, first_line
from opcarve.native.verify.remedies import remedy_for
from opcarve.reference.comparison import Comparator, ComparisonResult
from opcarve.reference.eager import EagerReference, ReferenceEntry
from opcarve.reference.samples import Sample
from opcarve.reference.tolerance import Tolerance

log = logging.getLogger(__name__)

_SKIP_VERIFICATION = "give verify=False (--no-verify) to go on unchecked"


class OriginalModule:
    """This remembers the user's module as it was compiled. They may later call it, train it or load other weights."""

    def __init__(self, module: torch.nn.Module | None) -> None:
        """Without a module nothing is copied, which suits one that is used before the user can change it."""
        containers: list[StateContainer] = []
        if module is not None:
            containers = [
                *reachable_containers(module),
                *(TensorContents("", weight) for weight in module.parameters() if is_dense_tensor(weight)),
            ]
        self._as_compiled = Snapshot(containers)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the module back as it was for the length of the block."""
        changed = self._as_compiled.changed()
        present = Snapshot(changed)
        try:
            self._as_compiled.restore(changed)
            yield
        finally:
            present.restore()


def _is_comparable(value: Any) -> bool:
    """Return whether a value is a number, or a dense CPU tensor of a dtype that the comparison knows."""
    if not isinstance(value, torch.Tensor):
        return isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
    has_tolerance = dtype_name(value) in RTOL or not (value.is_floating_point() or value.is_complex())
    return is_strided(value) and value.is_cpu and has_tolerance and not value.is_quantized


def output_names(result: Any, inputs: Sequence[str]) -> list[str]:
    """Return a name for each leaf of a result, as a build gives them. None is the name of an input."""
    names = []
    for path, _ in pytree.tree_leaves_with_path(result):
        name = path_name(path)
        names.append(name if name and not name[0].isdigit() else f"output_{name}".rstrip("_"))
    return unique([*inputs, *names])[len(inputs) :]


@contextmanager
def _with_rng_state(state: torch.Tensor) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        yield


class FirstCallCheck:
    """The check holds what one graph must compute from its first state. It writes to the inputs in `written`."""

    def __init__(
        self, captured: Captured, original: OriginalModule, written: Sequence[str], handlers: Sequence[str]
    ) -> None:
        self._original = original
        self._input_names = list(captured.inputs)
        self._handlers = handlers
        program = captured.program
        traced = [result.meta.get("val") if isinstance(result, Node) else None for result in user_outputs(program)]
        names = output_names(pytree.tree_unflatten([0] * len(traced), program.call_spec.out_spec), self._input_names)
        self._entry = ReferenceEntry(
            program=program,
            eager=captured.eager,
            python_state=captured.notes.python_state,
            outputs=[name if _is_comparable(value) else None for name, value in zip(names, traced, strict=True)],
            written=[name for name in written if _is_comparable(captured.inputs[name])],
        )

    def run_and_compare(self, run: Callable[[list[Any]], list[Any]], leaves: list[Any]) -> list[Any]:
        """Return `run(leaves)`, or raise a VerificationError. Eager gets copies of them and the same random numbers."""
        same_random_numbers = partial(_with_rng_state, torch.get_rng_state())
        reference = EagerReference({UNNAMED_ENTRY: self._entry}, make_rng_scope=lambda: same_random_numbers)
        inputs = dict(zip(self._input_names, clone_tensors(leaves), strict=True))
        sample = Sample(inputs=inputs, origin="user", label="the first inputs")
        try:
            with self._original.restored():
                (expected,), _ = reference.run([[sample]])
        except InputError as refusal:
            results = run(leaves)  # Where it fails too, its own message is the usual one.
            cause = refusal.__cause__
            if not isinstance(cause, NotImplementedError):
                raise InputError(
                    f"the model fails in eager PyTorch on {sample}: {failure(cause or refusal)}; "
                    f"correct them, or {_SKIP_VERIFICATION}"
                ) from cause
            log.warning("the result is not compared with eager's, which lacks a kernel: %s", first_line(cause))
            return results
        results = run(leaves)
        named_values = zip([*self._input_names, *self._entry.outputs], [*leaves, *results], strict=True)
        actual = {name: value for name, value in named_values if name in expected.values}
        # As on a synthetic sample, a tie that is broken the other way is no fault.
        lenient = replace(expected, sample=replace(sample, origin="synthetic"))
        with self._original.restored():
            self._require_match(Comparator(reference, [lenient], Tolerance()).compare([actual]))
        return results

    def _require_match(self, comparison: ComparisonResult) -> None:
        fault = comparison.fault
        if fault is None:
            return
        compilers = " or ".join(name for name in self._handlers if name != "aten")
        if fault.cause in ("export", "shape", "unstable"):
            remedy = f"{remedy_for(fault.cause, {})}; or {_SKIP_VERIFICATION}"
        elif compilers:
            remedy = f"Leave {compilers} out of the handlers, or {_SKIP_VERIFICATION}"
        else:
            remedy = f"An operator of the model gives other results from call to call; {_SKIP_VERIFICATION}"
        verification = Verification(
            ok=False,
            samples=1,
            max_error=comparison.max_error,
            rtol=None,
            atol=None,
            problem=fault.problem,
            cause=fault.cause,
            remedy=remedy,
        )
        raise VerificationError(
            f"the compiled model differs from eager PyTorch: {fault.problem}. {remedy}", verification
        )
