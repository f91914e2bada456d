"""A build's random numbers. Each is a hash of the seed, the number of its draw and its position in that draw.

So no element waits for another, and neither threads nor vector widths change the numbers.
"""

from dataclasses import dataclass

import torch

from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import compute
from opcarve.native.ir.offsets import flatten
from opcarve.native.ir.values import Value, apply, count

_SEED, _DRAW_COUNT = 0, 1
"""The two words of a generator. `oc_seed` in context.h knows this layout."""
_LOW_63_BITS = 2**63 - 1


def new_generator() -> Buffer:
    """Return a buffer of the state that holds the seed, and how many draws have been made from it."""
    return Buffer((2,), torch.int64, "state", data=lambda: torch.zeros(2, dtype=torch.int64))


@dataclass
class Draws:
    """Numbers the draws that one run of a program makes."""

    generator: Buffer
    allow_dropout: bool
    """Active dropout in a model in training mode is an oversight, but some models apply it on purpose in eval mode."""
    count: int = 0

    def bits(self, shape: Shape) -> Buffer:
        """Draw a tensor of non-negative int64s."""

        def draw_key() -> Value:
            return apply("mix", apply("mix", self.generator[_SEED], 0), self.generator[_DRAW_COUNT] + self.count)

        key = compute((), draw_key)
        self.count += 1
        return compute(shape, lambda *index: apply("mix", key[()], count(flatten(index, shape))) & _LOW_63_BITS)

    def advanced_generator(self) -> Buffer:
        """Return the generator's contents after the run."""
        # Element 0, the seed, gains nothing. Element 1, the counter, gains this run's draws.
        return compute((2,), lambda word: self.generator[word] + count(word * self.count))
