"""Inputs generated from a seed, so that a build can store calls that hold none of the user's data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..common.records.manifest import TensorSpec, is_size_input
from .arrays import Array

FLOAT_STEPS = 1 << 20
"""How many values between 0 and 1 a seeded float can have."""
HALF_FLOAT_STEPS = 1 << 7
"""The same for an input that the model takes in 16 bits, where float16 and bfloat16 must hold every value exactly."""


@dataclass(frozen=True, kw_only=True)
class SeededInput:
    """A recipe for an array: whole numbers drawn from `low` to `high`, both included, and divided by `divisor`."""

    dtype: str
    shape: Sequence[int]
    seed: int = 0
    low: int
    high: int
    divisor: int = 1
    diagonal: int = 0
    """A number that is then added to the diagonal of the last two axes, which must be equally long."""

    def array(self) -> Array:
        """Generate the array, which is the same on every machine and in every release."""
        # NumPy promises the raw stream of PCG64 in every release, and not the results of its distributions.
        raw = np.random.PCG64(self.seed).random_raw(math.prod(self.shape))
        draws = raw % np.uint64(self.high - self.low + 1)
        values = (draws.astype(np.int64) + self.low).reshape(self.shape) / self.divisor
        if self.diagonal:
            values += self.diagonal * np.eye(self.shape[-1])
        return np.array(values, self.dtype)


@dataclass(frozen=True, kw_only=True)
class InputStyle:
    """A style says which values seeded inputs take. Floats always lie in (0, 1], where most functions are defined."""

    integers: tuple[int, int]
    """The lowest and the highest integer. Masks, indices, counts and divisors accept different ranges."""
    dominant_diagonal: bool = False
    """Whether square matrices are made invertible and positive definite."""


INPUT_STYLES = (
    InputStyle(integers=(0, 1)),
    InputStyle(integers=(1, 1)),
    InputStyle(integers=(0, 0)),
    InputStyle(integers=(0, 0), dominant_diagonal=True),
)
"""The styles in the order in which they are tried, until the model accepts one."""


def _seeded_input(
    spec: TensorSpec, shape: tuple[int, ...], seed: int, style: InputStyle, float_steps: int
) -> SeededInput:
    if spec.default is not None:
        return SeededInput(dtype=spec.dtype, shape=shape, low=spec.default, high=spec.default)
    if np.dtype(spec.dtype).kind not in "fc":
        low, high = style.integers
        return SeededInput(dtype=spec.dtype, shape=shape, seed=seed, low=low, high=high)
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    diagonal = shape[-1] if style.dominant_diagonal and is_square else 0
    return SeededInput(
        dtype=spec.dtype, shape=shape, seed=seed, low=1, high=float_steps, divisor=float_steps, diagonal=diagonal
    )


def seeded_inputs(
    specs: Sequence[TensorSpec],
    lengths: Mapping[str, int],
    style: InputStyle,
    first_seed: int = 0,
    halves: Sequence[str] = (),
) -> dict[str, SeededInput]:
    """Return an entry's inputs at the `lengths` of its dynamic axes. `halves` names those taken as 16-bit floats."""
    inputs = {
        name: SeededInput(dtype="int64", shape=(), low=length, high=length)
        for name, length in lengths.items()
        if is_size_input(name)
    }
    for seed, spec in enumerate(specs, first_seed):
        shape = spec.shape_at(lengths)
        float_steps = HALF_FLOAT_STEPS if spec.name in halves else FLOAT_STEPS
        inputs[spec.name] = _seeded_input(spec, shape, seed, style, float_steps)
    return inputs
