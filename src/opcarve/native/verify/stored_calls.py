"""Makes the calls that a build keeps for `opcarve verify`, and says how near their results must come.

Their inputs are seeded, and take nothing from the examples but shapes and dtypes: an example is often a real record,
and the varied inputs of verification are shuffles of it.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opcarve.common.compare import as_array
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.ir.dtypes import HALVES
from opcarve.reference.eager import EagerReference, NamedOutputs, ReferenceResult, RunResult
from opcarve.reference.samples import Sample, round_robin
from opcarve.reference.sizes import Lengths, SizeRange
from opcarve.reference.tolerance import default_tolerance
from opcarve.runtime.answers import StoredCall, StoredOutput, excerpt_of
from opcarve.runtime.seeded_inputs import INPUT_STYLES, InputStyle, SeededInput, seeded_inputs

_SEEDS_PER_CALL = 1 << 16


@dataclass(frozen=True)
class SeededCall:
    """A SeededCall holds inputs that can be made again from their seeds, and eager's result for them."""

    inputs: dict[str, SeededInput]
    expected: ReferenceResult


def _safe_styles(sources: GeneratedSources) -> Sequence[InputStyle]:
    """Return the styles of input to try. Eager's `embedding_bag` reads stray memory unless its offsets rise from 0."""
    has_bags = any("embedding_bag" in operator for operator in sources.operators)
    return [style for style in INPUT_STYLES if style.integers == (0, 0)] if has_bags else INPUT_STYLES


def _lengths_to_store(sizes: SizeRange) -> list[Lengths]:
    """Return the examples' lengths, other ones to follow them with, and those of each further variant."""
    examples = {axis.name: axis.example for axis in sizes.axes}
    others = [lengths for lengths in sizes.choices()[0] if lengths not in sizes.of_variants]
    return [examples, others[-1] if others else examples, *sizes.of_variants]


def _sample(entry: str, examples: Mapping[str, Any], inputs: Mapping[str, SeededInput]) -> Sample:
    leaves = dict(examples)
    for name, seeded in inputs.items():
        array, example = seeded.array(), examples[name]
        leaves[name] = torch.from_numpy(array).to(example.dtype) if torch.is_tensor(example) else array.item()
    return Sample(entry=entry, inputs=leaves, origin="synthetic", label="seeded inputs")


def seeded_calls(
    sources: GeneratedSources, reference: EagerReference, ranges: Mapping[str, SizeRange]
) -> list[SeededCall]:
    """Return seeded calls that eager accepts, with the entries in turn."""
    if any(lowered.program.may_not_end for lowered in sources.graphs.values()):  # Seeded inputs might not stop it.
        return []
    inputs_of: dict[Sample, dict[str, SeededInput]] = {}
    seeds = itertools.count(step=_SEEDS_PER_CALL)

    def candidates(entry: str, lengths: Lengths) -> list[Sample]:
        examples, specs = sources.graphs[entry].captured.inputs, sources.signatures[entry].inputs
        seed = next(seeds)
        halves = [name for name, example in examples.items() if getattr(example, "dtype", None) in HALVES]
        samples: list[Sample] = []
        for style in _safe_styles(sources):
            inputs = seeded_inputs(specs, lengths, style, seed, halves)
            if inputs not in [inputs_of[sample] for sample in samples]:
                samples.append(_sample(entry, examples, inputs))
                inputs_of[samples[-1]] = inputs
        return samples

    queues = [[candidates(entry, lengths) for lengths in _lengths_to_store(ranges[entry])] for entry in ranges]
    accepted, _ = reference.run(round_robin(queues))
    return [SeededCall(inputs_of[expected.sample], expected) for expected in accepted]


def _largest_error(actual: Any, expected: Any) -> float:
    got, want = as_array(actual), as_array(expected)
    if got.shape != want.shape:  # A size from data, decided by rounding.
        return 0.0
    with np.errstate(all="ignore"):
        errors = np.abs(got.astype(np.result_type(got, float)) - want)
    return float(errors.max(initial=0.0, where=np.isfinite(errors)))


def _stored_output(results: Sequence[Any], expected: Any, on_all_calls: Sequence[Any]) -> StoredOutput:
    """Return an excerpt of one output, with its tolerance.

    Another CPU or C library may round the other way, so twice the build's distance from eager is allowed too.
    """
    tolerance, kept = default_tolerance(on_all_calls), as_array(results[0])
    drift = 2 * max(_largest_error(result, expected) for result in results)
    return StoredOutput(shape=kept.shape, excerpt=excerpt_of(kept), rtol=tolerance.rtol, atol=tolerance.atol + drift)


def _stored_call(call: SeededCall, results: Sequence[NamedOutputs], calls: Sequence[SeededCall]) -> StoredCall:
    entry = call.expected.sample.entry
    of_entry = [other.expected.values for other in calls if other.expected.sample.entry == entry]
    outputs = {
        name: _stored_output([result[name] for result in results], expected, [values[name] for values in of_entry])
        for name, expected in call.expected.values.items()
    }
    return StoredCall(entry=entry, inputs=call.inputs, outputs=outputs)


def calls_to_store(calls: Sequence[SeededCall], runs: Sequence[Sequence[RunResult]]) -> list[StoredCall]:
    """Return the calls before the first that the build refuses. `runs` has its results, for each CPU that ran."""
    stored = []
    for call, *results in zip(calls, *runs, strict=True):
        if any(isinstance(result, str) for result in results):
            break
        stored.append(_stored_call(call, results, calls))
    return stored
