"""A captured module at other sizes than its examples'. Lengths are given by axis, as in `{"x:0": 3}`."""

from collections.abc import Mapping
from dataclasses import replace

from opcarve.capture.eager.failures import failure
from opcarve.capture.eager.index_checks import checking_indices
from opcarve.capture.eager.model import EagerModel
from opcarve.capture.eager.runs import Inputs, call_repeatably, with_axes
from opcarve.capture.export.tracing import export
from opcarve.capture.model import Captured
from opcarve.capture.state.containers import Snapshot
from opcarve.capture.state.tracking import changeable
from opcarve.errors import InputError


def _inputs_at(model: Captured, lengths: Mapping[str, int]) -> Inputs:
    axes = {key: key.rpartition(":") for key in lengths if key not in model.inputs}
    sizes = {(name, int(axis)): lengths[key] for key, (name, _, axis) in axes.items()}
    leaves = {name: lengths.get(name, leaf) for name, leaf in model.inputs.items()}
    return with_axes((model.args, model.kwargs), leaves, sizes)


def eager_refusal(model: Captured, lengths: Mapping[str, int]) -> str | None:
    """Why eager fails on the examples at these lengths, or None."""
    start = Snapshot(changeable(model.program))
    try:
        with checking_indices(model.program):
            call_repeatably(model.eager, _inputs_at(model, lengths))
    except Exception as error:
        return failure(error)
    finally:
        start.restore()
    return None


def capture_at(model: Captured, lengths: Mapping[str, int]) -> Captured:
    """Export again. An axis of length 0 or 1 is fixed; the others stay as dynamic as the model's code lets them."""
    assert model.module is not None
    args, kwargs = _inputs_at(model, lengths)
    ranges = {(name, axis): limits for (name, axis), limits in model.ranges.items() if lengths[f"{name}:{axis}"] > 1}
    ((program, problem),) = export([(EagerModel(model.module, args, kwargs), ranges)], may_specialise=True)
    if problem:
        raise InputError(problem)
    return replace(model, program=program, args=args, kwargs=kwargs, ranges=ranges)
