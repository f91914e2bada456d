"""This module runs and exports a captured module at other sizes than its examples'.

Lengths are given by axis, as in `{"x:0": 3}`, or by name for an input that is a number.
"""

from collections.abc import Mapping
from dataclasses import replace

from opcarve.capture.eager.failures import failure
from opcarve.capture.eager.index_checks import checking_indices
from opcarve.capture.eager.model import EagerModel
from opcarve.capture.eager.resize import with_axes
from opcarve.capture.eager.runs import Inputs, call_repeatably
from opcarve.capture.export.tracing import export
from opcarve.capture.model import Captured
from opcarve.capture.state.containers import Snapshot
from opcarve.capture.state.tracking import mutable_state
from opcarve.errors import InputError


def _inputs_at(model: Captured, lengths: Mapping[str, int]) -> Inputs:
    leaves = dict(model.inputs)
    axis_lengths = {}
    for key, length in lengths.items():
        if key in leaves:
            leaves[key] = length
        else:
            name, _, axis = key.rpartition(":")
            axis_lengths[name, int(axis)] = length
    return with_axes((model.args, model.kwargs), leaves, axis_lengths)


def eager_refusal(model: Captured, lengths: Mapping[str, int]) -> str | None:
    """Return why eager fails on the examples at these lengths, or None if it does not."""
    snapshot = Snapshot(mutable_state(model.program, model.notes.python_state))
    try:
        with checking_indices(model.program):
            call_repeatably(model.eager, _inputs_at(model, lengths))
    except Exception as error:
        return failure(error)
    finally:
        snapshot.restore()
    return None


def capture_at(model: Captured, lengths: Mapping[str, int]) -> Captured:
    """Export again. An axis of length 0 or 1 is fixed; the others stay as dynamic as the model's code lets them."""
    assert model.module is not None
    args, kwargs = _inputs_at(model, lengths)
    ranges = {(name, axis): limits for (name, axis), limits in model.ranges.items() if lengths[f"{name}:{axis}"] > 1}
    result = export(EagerModel(model.module, args, kwargs), ranges, may_specialise=True)
    if result.problem:
        raise InputError(result.problem)
    return replace(model, program=result.program, notes=result.notes, args=args, kwargs=kwargs, ranges=ranges)
