"""Seeded variations of the example inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.sizes import Ranges
from opcarve.reference.patterns import ValueGenerator
from opcarve.reference.samples import EXAMPLES, Inputs, Sample
from opcarve.reference.sizes import Lengths, lengths_text, nearby_lengths

VARIATIONS = 2
"""How many samples are invented at the examples' own sizes."""


def _invented(examples: Inputs, lengths: Lengths, generator: torch.Generator, *, floats: bool, others: bool) -> Inputs:
    """Inputs at these lengths. `floats` and `others` say which tensors get other values."""
    tensors = {name: value for name, value in examples.items() if torch.is_tensor(value)}
    before = {f"{name}:{axis}": size for name, value in tensors.items() for axis, size in enumerate(value.shape)}
    changes = [(before[axis] if axis in before else examples[axis], length) for axis, length in lengths.items()]
    inputs: Inputs = {name: lengths.get(name, value) for name, value in examples.items()}
    for name, example in tensors.items():
        shape = [lengths.get(f"{name}:{axis}", size) for axis, size in enumerate(example.shape)]
        varies = floats if example.is_floating_point() or example.is_complex() else others
        inputs[name] = ValueGenerator(generator=generator, lengths=changes, varies=varies).like(example, shape)
    return inputs


def sample_candidates(entry: str, examples: Inputs, sizes: Sequence[Lengths]) -> list[list[Sample]]:
    """An entry's samples: its examples, variations of them, and a variation at each of `sizes`.

    Each comes as a list of candidates, from the most varied to the least. The first that eager accepts is to be used.
    """
    generator = torch.Generator().manual_seed(0)
    found = [[Sample(entry=entry, inputs=examples, origin="example", label=EXAMPLES)]]
    for lengths in [*({} for _ in range(VARIATIONS)), *sizes]:
        label = f"varied inputs ({lengths_text(lengths)})" if lengths else "varied inputs"
        degrees = [(True, True), (True, False), *([(False, False)] if lengths else [])]
        varied = (_invented(examples, lengths, generator, floats=floats, others=others) for floats, others in degrees)
        found.append([Sample(entry=entry, inputs=inputs, origin="synthetic", label=label) for inputs in varied])
    return found


def probe_inputs(program: ExportedProgram, examples: Inputs, ranges: Ranges | None = None) -> list[list[Any]]:
    """The leaves of the examples, and of one more sample with every dynamic axis resized."""
    samples = [examples]
    if lengths := nearby_lengths(program, examples, ranges or {}):
        samples.append(_invented(examples, lengths, torch.Generator().manual_seed(0), floats=False, others=False))
    return [list(inputs.values()) for inputs in samples]
