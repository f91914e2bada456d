"""Combines the verdicts on an operator's sample calls into one, which names the limit when they disagree."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opcarve.common.compare import dtype_name
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private.graphs import OpOverload, schema
from opcarve.operators.catalog.samples import Sample, first_spec, option_text, specs_in

ONLY_CONSTANTS = "only where its tensors but the first are constants"

SampleVerdict = Callable[[Sample], Verdict]
"""It gives the verdict on one call. A refusal is `partial` if the target has the kernel and objects to an argument."""


def _is_left_out(value: Any) -> bool:
    return value is None or value == []


def _limit_text(name: str, refused_value: Any, accepted_values: list[Any]) -> str:
    """Describe the limit on one argument, such as `not with ord='nuc'`."""
    if _is_left_out(refused_value):
        return f"only with {name}"
    if option := option_text(name, refused_value):
        return f"not with {option}"
    if all(map(_is_left_out, accepted_values)):
        return f"not with {name}"
    if isinstance(refused_value, int | float) and refused_value < 0:
        return f"not with a negative {name}"
    return f"not with every {name}"


def _find_limit(op: OpOverload, refused: Sample, accepted: Sequence[Sample], verdict_on: SampleVerdict) -> str | None:
    """Find the argument that a refusal is owed to, by giving each in turn a value that was accepted."""
    for parameter in schema(op).arguments:
        name = parameter.name
        refused_value = refused.get(name, parameter.default_value)
        accepted_values = [sample.get(name, parameter.default_value) for sample in accepted]
        if refused_value in accepted_values:
            continue
        substitutes = {repr(value): value for value in accepted_values if not specs_in(value)}
        if any(verdict_on(refused | {name: value}).ok for value in substitutes.values()):
            return _limit_text(name, refused_value, accepted_values)
    refused_spec = first_spec(refused)
    if refused_spec and all(spec and spec.dtype != refused_spec.dtype for spec in map(first_spec, accepted)):
        return f"not with {dtype_name(refused_spec)} tensors"
    return None


def _verdict_when_none_is_accepted(verdicts: Sequence[Verdict]) -> Verdict:
    """Return a refusal, unless the target has the kernel and only objects to the arguments that were tried."""
    refusals = [verdict for verdict in verdicts if verdict.status == "unsupported"]
    for refusal in refusals:
        if refusal.partial:
            reason = f"not on the arguments that were tried: {refusal.reason}"
            return replace(refusal, status="decomposed" if refusal.into else "supported", reason=reason)
    return (refusals or verdicts)[0]


def combined_verdict(op: OpOverload, samples: Sequence[Sample], verdict_on: SampleVerdict) -> Verdict:
    """Return the verdict on an operator from those on its samples. It is `partial` if only some are accepted."""
    verdicts = [verdict_on(sample) for sample in samples]
    tried = list(zip(samples, verdicts, strict=True))
    accepted = [sample for sample, verdict in tried if verdict.ok]
    if not accepted:
        return _verdict_when_none_is_accepted(verdicts)
    best = max(
        (verdict for verdict in verdicts if verdict.ok), key=lambda verdict: (not verdict.partial, bool(verdict.into))
    )
    refused = [(sample, verdict) for sample, verdict in tried if verdict.status == "unsupported"]
    if not refused:
        return best
    causes = [_find_limit(op, sample, accepted, verdict_on) for sample, _ in refused]
    limits = list(dict.fromkeys(filter(None, causes)))
    if None in causes:
        limits.append("not on some other arguments" if limits else "not on some arguments")
    reason = ", ".join(limits)
    # A tool's complaint about an argument that was left out adds nothing to its name.
    if not all(limit.startswith("only with") for limit in limits):
        _, first_refusal = refused[0]
        reason += f": {first_refusal.reason}"
    return replace(best, partial=True, reason=reason)
