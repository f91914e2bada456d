"""Inputs that follow from a few numbers, so that a build can store calls that owe nothing to the user's data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opcarve.common.records.manifest import TensorSpec
from opcarve.runtime.arrays import Array

FLOAT_STEPS = 1 << 20
"""How many values between 0 and 1 a seeded float can have, unless its dtype has too few bits."""
HALF_FLOAT_STEPS = 1 << 7


@dataclass(frozen=True, kw_only=True)
class SeededInput:
    """An array of whole numbers drawn from `low` to `high`, both included, and divided by `divisor`."""

    dtype: str
    shape: Sequence[int]
    seed: int = 0
    low: int
    high: int
    divisor: int = 1
    diagonal: int = 0
    """What is then added to the diagonal of the last two axes, which are of one length."""

    def array(self) -> Array:
        # NumPy promises the raw stream of PCG64 in every release, and not the results of its distributions.
        draws = np.random.PCG64(self.seed).random_raw(math.prod(self.shape)) % np.uint64(self.high - self.low + 1)
        values = (draws.astype(np.int64) + self.low).reshape(self.shape) / self.divisor
        if self.diagonal:
            values += self.diagonal * np.eye(self.shape[-1])
        return np.array(values, self.dtype)


@dataclass(frozen=True, kw_only=True)
class InputStyle:
    """A kind of seeded values. Floats always lie above 0 and up to 1, where most functions are defined."""

    integers: tuple[int, int]
    """The lowest and the highest. Masks, indices, counts and divisors each accept some of these."""
    dominant_diagonal: bool = False
    """Whether square matrices are made invertible and positive definite."""


INPUT_STYLES = (
    InputStyle(integers=(0, 1)),
    InputStyle(integers=(1, 1)),
    InputStyle(integers=(0, 0)),
    InputStyle(integers=(0, 0), dominant_diagonal=True),
)
"""In the order in which they are offered to a model."""


def _seeded_input(
    port: TensorSpec, shape: tuple[int, ...], seed: int, style: InputStyle, float_steps: int
) -> SeededInput:
    if port.default is not None:
        return SeededInput(dtype=port.dtype, shape=shape, low=port.default, high=port.default)
    if np.dtype(port.dtype).kind not in "fc":
        return SeededInput(dtype=port.dtype, shape=shape, seed=seed, low=style.integers[0], high=style.integers[1])
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    diagonal = shape[-1] if style.dominant_diagonal and is_square else 0
    return SeededInput(
        dtype=port.dtype, shape=shape, seed=seed, low=1, high=float_steps, divisor=float_steps, diagonal=diagonal
    )


def seeded_inputs(
    ports: Sequence[TensorSpec],
    lengths: Mapping[str, int],
    style: InputStyle,
    first_seed: int = 0,
    halves: Sequence[str] = (),
) -> dict[str, SeededInput]:
    """An entry's inputs at the `lengths` of its dynamic axes. `halves` names those that the model takes in 16 bits."""
    inputs = {
        name: SeededInput(dtype="int64", shape=(), low=length, high=length)
        for name, length in lengths.items()
        if ":" not in name  # An input that is a size itself.
    }
    for seed, port in enumerate(ports, first_seed):
        shape = tuple(lengths[size] if isinstance(size, str) else size or 0 for size in port.shape)
        float_steps = HALF_FLOAT_STEPS if port.name in halves else FLOAT_STEPS
        inputs[port.name] = _seeded_input(port, shape, seed, style, float_steps)
    return inputs
