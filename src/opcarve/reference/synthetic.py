"""This module makes synthetic samples: seeded variations of the example inputs."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.resize import resized
from opcarve.capture.sizes import Ranges
from opcarve.reference.patterns import ValueGenerator
from opcarve.reference.samples import EXAMPLES, Inputs, Sample
from opcarve.reference.sizes import Lengths, axis_lengths, lengths_text, nearby_lengths

VARIATIONS = 2
"""This many samples are made at the examples' own sizes."""


class _Variation(NamedTuple):
    """A variation says which tensors get other values than the examples'."""

    floats: bool
    integers: bool
    """Whether integers and booleans do."""


_ALL = _Variation(floats=True, integers=True)
_FLOATS_ONLY = _Variation(floats=True, integers=False)
_SIZES_ONLY = _Variation(floats=False, integers=False)


def _synthetic_inputs(
    examples: Inputs, lengths: Lengths, generator: torch.Generator, variation: _Variation, caches: Collection[str] = ()
) -> Inputs:
    example_lengths = examples | axis_lengths(examples)
    resizings = [(example_lengths[axis], length) for axis, length in lengths.items()]
    inputs: Inputs = {}
    for name, example in examples.items():
        if not torch.is_tensor(example):
            inputs[name] = lengths.get(name, example)
            continue
        shape = [lengths.get(f"{name}:{axis}", size) for axis, size in enumerate(example.shape)]
        if name in caches:
            inputs[name] = resized(example, shape)
            continue
        varies = variation.floats if example.is_floating_point() or example.is_complex() else variation.integers
        inputs[name] = ValueGenerator(generator=generator, resizings=resizings, varies=varies).like(example, shape)
    return inputs


def sample_candidates(
    entry: str, examples: Inputs, sizes: Sequence[Lengths], caches: Collection[str] = ()
) -> list[list[Sample]]:
    """Return an entry's samples: its examples, variations of them, and a variation at every one of `sizes`.

    A sample comes as a list of candidates, from the most varied to the least. The first that eager accepts is used.
    The inputs in `caches` keep the examples' values, since they are large and a call reads little of them.
    """
    generator = torch.Generator().manual_seed(0)

    def candidates(lengths: Lengths) -> list[Sample]:
        label = f"varied inputs ({lengths_text(lengths)})" if lengths else "varied inputs"
        variations = [_ALL, _FLOATS_ONLY, _SIZES_ONLY] if lengths else [_ALL, _FLOATS_ONLY]
        varied = (_synthetic_inputs(examples, lengths, generator, variation, caches) for variation in variations)
        return [Sample(entry=entry, inputs=inputs, origin="synthetic", label=label) for inputs in varied]

    return [
        [Sample(entry=entry, inputs=examples, origin="example", label=EXAMPLES)],
        *(candidates({}) for _ in range(VARIATIONS)),
        *map(candidates, sizes),
    ]


def probe_inputs(program: ExportedProgram, examples: Inputs, ranges: Ranges | None = None) -> list[list[Any]]:
    """Return the leaves of the examples and, if any axis is dynamic, of one more sample with all those resized."""
    samples = [examples]
    if lengths := nearby_lengths(program, examples, ranges or {}):
        samples.append(_synthetic_inputs(examples, lengths, torch.Generator().manual_seed(0), _SIZES_ONLY))
    return [list(inputs.values()) for inputs in samples]
