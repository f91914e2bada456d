"""A build's random numbers. Each is a hash of the seed, the number of its draw and its place in that draw.

So no element waits for another, and threads and vector widths change nothing.
"""

from dataclasses import dataclass

import torch

from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import flatten
from opcarve.native.ir.values import apply, count


def new_generator() -> Buffer:
    """The seed, and how many draws have been made from it. `oc_seed` in csrc/context.h knows this layout."""
    return Buffer((2,), torch.int64, "state", data=lambda: torch.zeros(2, dtype=torch.int64))


@dataclass
class Draws:
    """Those of one run."""

    generator: Buffer
    allow_dropout: bool
    """Dropout that is on in a model in training mode is an oversight, but some models apply it on purpose."""
    made: int = 0

    def bits(self, shape: Shape) -> Buffer:
        key = compute((), lambda: apply("mix", apply("mix", self.generator[0], 0), self.generator[1] + self.made))
        self.made += 1
        return compute(shape, lambda *index: apply("mix", key[()], count(flatten(index, shape))) & (2**63 - 1))

    def generator_afterwards(self) -> Buffer:
        return compute((2,), lambda word: self.generator[word] + count(word * self.made))
