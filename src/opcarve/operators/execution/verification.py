"""Eager PyTorch as the reference for a compiled graph's first result."""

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

_UNVERIFIED = "give verify=False (--no-verify) to go on unchecked"


class OriginalModule:
    """The user's module as it was when it was compiled. They may go on to call it, train it or load other weights."""

    def __init__(self, module: torch.nn.Module | None) -> None:
        """Without a module, nothing is copied: it is used before the user can change it."""
        holders: list[StateContainer] = []
        if module is not None:
            holders = [
                *reachable_containers(module),
                *(TensorContents("", weight) for weight in module.parameters() if is_dense_tensor(weight)),
            ]
        self._then = Snapshot(holders)

    @contextmanager
    def restored(self) -> Iterator[None]:
        changed = self._then.changed()
        now = Snapshot(changed)
        try:
            self._then.restore(changed)
            yield
        finally:
            now.restore()


def _is_comparable(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
    is_numeric = dtype_name(value) in RTOL or not (value.is_floating_point() or value.is_complex())
    return is_strided(value) and value.is_cpu and is_numeric and not value.is_quantized


def output_names(result: Any, inputs: Sequence[str]) -> list[str]:
    """A name for each leaf of a result, as a build gives them."""
    names = [path_name(path) for path, _ in pytree.tree_flatten_with_path(result)[0]]
    names = [name if name and not name[0].isdigit() else f"output_{name}".rstrip("_") for name in names]
    return unique([*inputs, *names])[len(inputs) :]


@contextmanager
def _drawing_from(state: torch.Tensor) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        yield


class FirstCallCheck:
    """What one graph must compute from its first state. `written` names the inputs that it writes to."""

    def __init__(
        self, captured: Captured, original: OriginalModule, written: Sequence[str], handlers: Sequence[str]
    ) -> None:
        self._original, self._names, self._handlers = original, list(captured.inputs), handlers
        program = captured.program
        traced = [result.meta.get("val") if isinstance(result, Node) else None for result in user_outputs(program)]
        names = output_names(pytree.tree_unflatten([0] * len(traced), program.call_spec.out_spec), self._names)
        self._subject = ReferenceEntry(
            program=program,
            eager=captured.eager,
            python_state=captured.notes.python_state,
            outputs=[name if _is_comparable(value) else None for name, value in zip(names, traced, strict=True)],
            written=[name for name in written if _is_comparable(captured.inputs[name])],
        )

    def compared(self, run: Callable[[list[Any]], list[Any]], leaves: list[Any]) -> list[Any]:
        """`run(leaves)`, unless that differs from eager, which gets copies of them and the same random numbers."""
        draws = partial(_drawing_from, torch.get_rng_state())
        oracle = EagerReference({UNNAMED_ENTRY: self._subject}, make_rng_scope=lambda: draws)
        inputs = dict(zip(self._names, clone_tensors(leaves), strict=True))
        sample = Sample(inputs=inputs, origin="user", label="the first inputs")
        try:
            with self._original.restored():
                (answer,), _ = oracle.run([[sample]])
        except InputError as refusal:
            results = run(leaves)  # Where it fails too, its own message is the usual one.
            if not isinstance(cause := refusal.__cause__, NotImplementedError):
                raise InputError(
                    f"the model fails in eager PyTorch on {sample}: {failure(cause or refusal)}; "
                    f"correct them, or {_UNVERIFIED}"
                ) from cause
            log.warning("the result is not compared with eager's, which lacks a kernel: %s", first_line(cause))
            return results
        results = run(leaves)
        named = zip([*self._names, *self._subject.outputs], [*leaves, *results], strict=True)
        outcome = {name: value for name, value in named if name in answer.values}
        # As on an invented sample, a tie that is broken the other way is no fault.
        lenient = replace(answer, sample=replace(sample, origin="synthetic"))
        with self._original.restored():
            self._require_match(Comparator(oracle, [lenient], Tolerance()).compare([outcome]))
        return results

    def _require_match(self, judgement: ComparisonResult) -> None:
        if (fault := judgement.fault) is None:
            return
        compilers = " or ".join(name for name in self._handlers if name != "aten")
        if fault.cause in ("export", "shape", "unstable"):
            remedy = f"{remedy_for(fault.cause, {})}; or {_UNVERIFIED}"
        elif compilers:
            remedy = f"Leave {compilers} out of the handlers, or {_UNVERIFIED}"
        else:
            remedy = f"An operator of the model gives other results from call to call; {_UNVERIFIED}"
        verification = Verification(
            ok=False,
            samples=1,
            max_error=judgement.max_error,
            rtol=None,
            atol=None,
            problem=fault.problem,
            cause=fault.cause,
            remedy=remedy,
        )
        raise VerificationError(
            f"the compiled model differs from eager PyTorch: {fault.problem}. {remedy}", verification
        )
