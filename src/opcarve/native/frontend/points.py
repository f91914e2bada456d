"""The sets of sizes at which an entry's conditions are evaluated, to find those that no program serves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from opcarve.native.ir.index import Size

MAX_POINTS = 1 << 18
"""A range with more combinations of sizes is sampled."""
_ALONG_A_LINE = 4096
_NEAR_AN_END = 4


@dataclass(frozen=True)
class Points:
    sizes: NDArray[np.int64]
    """[slots, points]. The first point has every size at its lower end."""
    complete: bool
    """Whether they are the whole range."""


def _lines(lows: NDArray[np.int64], highs: NDArray[np.int64], examples: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """All sizes growing together from their lower ends; and each alone, with the others at their examples."""
    steps = np.arange(_ALONG_A_LINE)
    lines = [np.minimum(lows + steps, highs)]
    for slot in range(len(lows)):
        stretches = [lows[slot] + steps, highs[slot] - steps, examples[slot] + steps - _ALONG_A_LINE // 2]
        own = np.unique(np.clip(stretches, lows[slot], highs[slot]))
        lines.append(examples.repeat(len(own), axis=1))
        lines[-1][slot] = own
    return lines


def points_in(sizes: Sequence[Size]) -> Points:
    lows, highs, examples = np.array([[(each.low, each.high, each.example)] for each in sizes]).transpose(2, 0, 1)
    counts = [each.high - each.low + 1 for each in sizes]
    if math.prod(counts) <= MAX_POINTS:
        return Points(np.indices(counts).reshape(len(sizes), -1) + lows, complete=True)
    generator, shape = np.random.default_rng(0), (len(sizes), MAX_POINTS // 4)
    # Guards mostly bear on small sizes and on ends, which even draws would seldom combine.
    spread = np.exp(generator.random(shape) * np.log(highs - lows + 1)).astype(np.int64)
    near = generator.integers(_NEAR_AN_END, size=shape)
    drawn = np.choose(generator.integers(4, size=shape), [lows + near, highs - near, lows + spread, lows + spread])
    return Points(np.hstack([*_lines(lows, highs, examples), np.clip(drawn, lows, highs)]), complete=False)
