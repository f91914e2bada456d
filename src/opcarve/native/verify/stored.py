"""Choose the calls that a build keeps for `opcarve verify`, and how near their answers must come."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opcarve.compare import as_array
from opcarve.native.emit.folder import Written
from opcarve.reference.oracle import Answer, Values
from opcarve.reference.tolerance import default_band
from opcarve.runtime.answers import StoredCall, StoredOutput, excerpt_of

USUAL_BYTES = 64 << 10
MAX_BYTES = 4 << 20
"""For the calls that say the most: each entry's first, and its second if the model has state."""


def _largest_error(actual: Any, expected: Any) -> float:
    with np.errstate(all="ignore"):
        errors = np.abs(as_array(actual).astype(float) - as_array(expected))
    return float(errors.max(initial=0.0, where=np.isfinite(errors)))


def _stored_output(results: Sequence[Any], expected: Any, on_all_samples: Sequence[Any]) -> StoredOutput:
    """Another CPU or C library may round the other way, so twice the build's distance from eager is allowed too."""
    band, kept = default_band(on_all_samples), as_array(results[0])
    drift = 2 * max(_largest_error(result, expected) for result in results)
    return StoredOutput(shape=kept.shape, excerpt=excerpt_of(kept), rtol=band.rtol, atol=band.atol + drift)


def _stored_call(written: Written, answers: Sequence[Answer], place: int, outcomes: Sequence[Values]) -> StoredCall:
    sample, signature = answers[place].sample, written.signatures[answers[place].sample.entry]
    passed = {port.name for port in signature.inputs} | {axis.name for axis in signature.axes}
    of_entry = [answer.values for answer in answers if answer.sample.entry == sample.entry]
    return StoredCall(
        entry=sample.entry,
        inputs={name: as_array(value) for name, value in sample.inputs.items() if name in passed},
        outputs={
            name: _stored_output([each[name] for each in outcomes], expected, [each[name] for each in of_entry])
            for name, expected in answers[place].values.items()
        },
    )


def calls_to_store(written: Written, answers: Sequence[Answer], runs: Sequence[Sequence[Any]]) -> list[StoredCall]:
    """The first calls, as many as are small. `runs` has the build's outcomes of `answers`, on each CPU that ran."""
    essential = len(written.signatures) * (2 if written.tables.buffers("state") else 1)
    calls, total = [], 0
    for place, outcomes in enumerate(zip(*runs, strict=True)):
        call = _stored_call(written, answers, place, outcomes)
        total += call.bytes
        if total > (MAX_BYTES if place < essential else USUAL_BYTES):
            break
        calls.append(call)
    return calls
