"""List the combinations of sizes at which an entry's conditions are tested, to find those that no variant serves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from opcarve.native.ir.index import Size

MAX_POINTS = 1 << 18
"""A range with more combinations of sizes is sampled."""
_LINE_LENGTH = 4096
"""How many consecutive sizes a sampled range has from each end, and around the example."""
_NEAR_AN_END = 4
"""A random size counts as near an end if it is less than this far from it."""

Column = NDArray[np.int64]
"""One number for each slot, as [slots, 1]. A slot is the index of one of an entry's dynamic sizes."""


@dataclass(frozen=True)
class Points:
    """Some combinations of an entry's sizes."""

    sizes: NDArray[np.int64]
    """The sizes as [slots, points]. The first point has every size at its lower end."""
    complete: bool
    """Whether they are the whole range."""


def _lines(lows: Column, highs: Column, examples: Column) -> list[NDArray[np.int64]]:
    """Return runs of points: all sizes growing together from their lower ends, and each alone beside the examples."""
    steps = np.arange(_LINE_LENGTH)
    lines = [np.minimum(lows + steps, highs)]
    for slot in range(len(lows)):
        stretches = [lows[slot] + steps, highs[slot] - steps, examples[slot] + steps - _LINE_LENGTH // 2]
        values = np.unique(np.clip(stretches, lows[slot], highs[slot]))
        line = examples.repeat(len(values), axis=1)
        line[slot] = values
        lines.append(line)
    return lines


def _random_points(lows: Column, highs: Column) -> NDArray[np.int64]:
    """Draw each size near one of its ends, or log-uniformly.

    Guards mostly bear on small sizes and on ends, which uniform draws would seldom combine.
    """
    generator = np.random.default_rng(0)
    shape = len(lows), MAX_POINTS // 4
    log_uniform = lows + np.exp(generator.random(shape) * np.log(highs - lows + 1)).astype(np.int64)
    from_end = generator.integers(_NEAR_AN_END, size=shape)
    choices = [lows + from_end, highs - from_end, log_uniform, log_uniform]
    return np.clip(np.choose(generator.integers(len(choices), size=shape), choices), lows, highs)


def points_in(sizes: Sequence[Size]) -> Points:
    """Return every combination of the sizes, or a fixed sample if there are too many. They come in slot order."""
    lows = np.array([[size.low] for size in sizes])
    highs = np.array([[size.high] for size in sizes])
    examples = np.array([[size.example] for size in sizes])
    counts = [size.high - size.low + 1 for size in sizes]
    if math.prod(counts) <= MAX_POINTS:
        return Points(np.indices(counts).reshape(len(sizes), -1) + lows, complete=True)
    return Points(np.hstack([*_lines(lows, highs, examples), _random_points(lows, highs)]), complete=False)
