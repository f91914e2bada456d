"""One verdict on an operator from the verdicts on its sample calls, which says so when they disagree."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opcarve.common.compare import dtype_name
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private.graphs import OpOverload, schema
from opcarve.operators.catalog.samples import Sample, option_text, outlines_in

ONLY_CONSTANTS = "only where its tensors but the first are constants"

Judge = Callable[[Sample], Verdict]
"""Gives the verdict on one call. A refusal is `partial` if the target has the kernel and objects to the arguments."""


def _limit(name: str, value: Any, taken_values: list[Any]) -> str:
    if value is None or value == []:
        return f"only with {name}"
    if option := option_text(name, value):
        return f"not with {option}"
    if all(other is None or other == [] for other in taken_values):
        return f"not with {name}"
    if isinstance(value, int | float) and value < 0:
        return f"not with a negative {name}"
    return f"not with every {name}"


def _cause(op: OpOverload, refused: Sample, taken: Sequence[Sample], judge: Judge) -> str | None:
    """The argument that a refusal is owed to. It is found by giving each, in turn, a value that was taken."""
    for parameter in schema(op).arguments:
        name = parameter.name
        value, *taken_values = (sample.get(name, parameter.default_value) for sample in (refused, *taken))
        if value in taken_values:
            continue
        others = {repr(other): other for other in taken_values if not outlines_in(other)}
        if any(judge(refused | {name: other}).ok for other in others.values()):
            return _limit(name, value, taken_values)
    first, *taken_firsts = (outlines_in(sample)[:1] for sample in (refused, *taken))
    if first and all(other and other[0].dtype != first[0].dtype for other in taken_firsts):
        return f"not with {dtype_name(first[0])} tensors"
    return None


def combined(op: OpOverload, samples: Sequence[Sample], judge: Judge) -> Verdict:
    """The operator is unsupported only if no sample is taken and none is refused merely for its arguments."""
    judged = [(sample, judge(sample)) for sample in samples]
    taken = [(sample, verdict) for sample, verdict in judged if verdict.ok]
    refused = [(sample, verdict) for sample, verdict in judged if verdict.status == "unsupported"]
    if not taken:
        for _, verdict in refused:
            if verdict.partial:
                reason = f"not on the arguments that were tried: {verdict.reason}"
                return replace(verdict, status="decomposed" if verdict.into else "supported", reason=reason)
        return (refused or judged)[0][1]
    best = max((verdict for _, verdict in taken), key=lambda verdict: (not verdict.partial, bool(verdict.into)))
    if not refused:
        return best
    causes = [_cause(op, sample, [sample for sample, _ in taken], judge) for sample, _ in refused]
    limits = list(dict.fromkeys(filter(None, causes)))
    if None in causes:
        limits.append("not on some other arguments" if limits else "not on some arguments")
    # A tool's complaint about an argument that was left out adds nothing to its name.
    why = "" if all(limit.startswith("only with") for limit in limits) else f": {refused[0][1].reason}"
    return replace(best, partial=True, reason=", ".join(limits) + why)
