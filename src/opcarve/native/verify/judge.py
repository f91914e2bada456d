"""Hold a compiled library against eager PyTorch."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opcarve.capture.factory import failure
from opcarve.capture.model import Captured
from opcarve.compare import RTOL, as_array, compare, dtype_name, typical_magnitude
from opcarve.errors import InputError
from opcarve.native.frontend.lower import SIZE_GUARD
from opcarve.native.frontend.signature import Signature
from opcarve.native.verify.samples import Inputs, further_inputs
from opcarve.records.build import Verification
from opcarve.runtime import Network, trees
from opcarve.torch_private.graphs import pytree

INT8_ERROR_BOUND = 0.25

Outcome = dict[str, Any] | str
"""What a build made of one sample: its outputs and the inputs that it wrote to, or why it failed."""


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    error_bound: float | None = None
    """For int8: a bound on each output's relative error as a whole, in place of one on each element."""


@dataclass(frozen=True, eq=False)
class Sample:
    label: str
    inputs: Inputs
    expected: dict[str, Any]
    """Eager's outputs by name, and the inputs that it wrote to."""


def checkpoint(module: torch.nn.Module) -> Callable[[], None]:
    """A function that puts the module's buffers back. Eager runs advance the user's own, which must stay as it was."""
    owned = [
        (each, *item) for each in module.modules() for item in [*each.named_buffers(recurse=False), *vars(each).items()]
    ]
    saved = [(owner, name, value, value.clone()) for owner, name, value in owned if isinstance(value, torch.Tensor)]

    def restore() -> None:
        with torch.no_grad():
            for owner, name, value, copy in saved:
                if value.layout == torch.strided and 0 not in value.stride() and not torch.equal(value, copy):
                    value.copy_(copy)
                setattr(owner, name, value)

    return restore


def copied(inputs: Inputs) -> Inputs:
    return {name: value.detach().clone() if torch.is_tensor(value) else value for name, value in inputs.items()}


def _eager(captured: Captured, signature: Signature, inputs: Inputs) -> dict[str, Any]:
    own = copied(inputs)
    args, kwargs = pytree.tree_unflatten(list(own.values()), pytree.tree_structure((captured.args, captured.kwargs)))
    with torch.no_grad():
        results = pytree.tree_leaves(captured.eager(*args, **kwargs))
    leaves = zip(trees.leaves(signature.result), results, strict=True)
    named = {name: value for (kind, name), value in leaves if kind in ("tensor", "number")}
    return copied(named | {port.name: own[port.name] for port in signature.inputs if port.mutated})


def _first_accepted(captured: Captured, signature: Signature, candidates: list[Inputs]) -> Iterator[Sample]:
    for inputs in candidates:
        restore = checkpoint(captured.eager)
        try:
            expected = _eager(captured, signature, inputs)
        except Exception:  # Eager refuses these values, so they say nothing about the build.
            restore()
            continue
        shapes = ", ".join(f"{port.name} {list(inputs[port.name].shape)}" for port in signature.inputs[:3])
        yield Sample(f"varied inputs ({shapes})", inputs, expected)
        return


def eager_samples(captured: Captured, signature: Signature) -> list[Sample]:
    """The runs follow one another without a reset, so a model's state is verified too."""
    restore = checkpoint(captured.eager)
    try:
        try:
            samples = [Sample("the example inputs", captured.inputs, _eager(captured, signature, captured.inputs))]
        except Exception as error:
            raise InputError(
                f"the model fails on its example inputs: {failure(error)}; correct the examples"
            ) from error
        for candidates in further_inputs(captured.inputs, signature):
            samples += _first_accepted(captured, signature, candidates)
        return samples
    finally:
        restore()


def _default_atol(samples: list[Sample], name: str) -> float | None:
    """From the output's size over all samples: one small result alone says little of how large its terms were."""
    values = [sample.expected[name] for sample in samples]
    if not torch.is_tensor(values[0]) or not values[0].is_floating_point():
        return None
    pooled = np.concatenate([as_array(value).ravel()[:: max(1, value.numel() // 100_000) | 1] for value in values])
    return RTOL[dtype_name(values[0])] * typical_magnitude(pooled)


def relative_error(actual: Any, expected: Any) -> float:
    """The length of the difference over the length of eager's result; for integers, the share that differ."""
    got, want = as_array(actual), as_array(expected)
    if want.dtype.kind != "f":
        return float(np.mean(got != want)) if want.size else 0.0
    # A mask's lowest float would dwarf everything else.
    ordinary = np.abs(want) < np.finfo(want.dtype).max / 4
    if compare(got[~ordinary], want[~ordinary]).problem or not np.isfinite(got[ordinary]).all():
        return np.inf
    reference = want[ordinary].astype(np.float64)
    difference = float(np.linalg.norm(got[ordinary] - reference))
    return difference and difference / max(float(np.linalg.norm(reference)), 1e-300)


def outcomes_of(network: Network, samples: list[Sample]) -> Iterator[Outcome]:
    for sample in samples:
        inputs = copied(sample.inputs)
        try:
            yield inputs | network.run(inputs)
        except InputError as error:
            yield str(error)


def verify(
    outcomes: Iterable[Outcome], samples: list[Sample], tolerance: Tolerance
) -> tuple[Verification, Sample | None]:
    """The result, and the sample that failed."""
    rtol, atol, bound = tolerance.rtol, tolerance.atol, tolerance.error_bound
    result = Verification(True, len(samples), 0.0, rtol, atol, error_bound=bound)
    floors = {name: _default_atol(samples, name) if atol is None else atol for name in samples[0].expected}
    for sample, actual in zip(samples, outcomes, strict=True):
        if isinstance(actual, str):
            if actual.startswith(SIZE_GUARD) and sample is not samples[0]:
                result = dataclasses.replace(result, samples=result.samples - 1)
                continue
            return dataclasses.replace(result, ok=False, problem=f"it fails on {sample.label}: {actual}"), sample
        for name, expected in sample.expected.items():
            difference = compare(actual[name], expected, rtol=rtol, atol=floors[name])
            result = dataclasses.replace(result, max_error=max(result.max_error, difference.max_error))
            problem = difference.problem
            if bound is not None and np.shape(actual[name]) == np.shape(expected):
                relative = relative_error(actual[name], expected)
                result = dataclasses.replace(result, relative_error=max(result.relative_error or 0.0, relative))
                problem = f"the relative error is {relative:.3g}, above {bound:g}" if relative > bound else None
            if problem:
                return dataclasses.replace(result, ok=False, problem=f"{name} on {sample.label}: {problem}"), sample
    return result, None
