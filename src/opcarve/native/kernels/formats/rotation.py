"""The basis in which block formats store a weight and quantise its input (rotate.h).

A language model has a few channels whose activations are far larger than the rest. Two changes of basis tame them
without changing a product. Channel equalisation divides each input channel by a factor, which the weight takes on.
Then a Hadamard rotation mixes each block of channels, in the input and in the weight alike.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch.nn.functional import pad

from opcarve.native import headers
from opcarve.native.ir.weights import Weight

BLOCK = headers.constants("rotate.h")["OC_BLOCK"]
MAX_EQUALISATION_FACTOR = 1024


@cache
def _hadamard(size: int) -> torch.Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2))


def blocks_in(depth: int) -> int:
    """Return how many blocks cover a column of this depth."""
    return -(-depth // BLOCK)


def rotated_channels(weight: Weight) -> int:
    """Return how many input channels are rotated. A last, partial block is not, so that its padding stays zero."""
    return weight.depth // BLOCK * BLOCK if weight.allows_rotation else 0


@dataclass(frozen=True, kw_only=True)
class Rotation:
    """A Rotation is one weight's change of basis.

    Rows have `depth` channels in the model's basis, and are padded to whole blocks in the rotated one.
    """

    depth: int
    rotated: int
    """How many channels are in rotated blocks."""
    input_factors: torch.Tensor
    """What the input's channels are multiplied by. Each is a bfloat16 that keeps the sum of a block finite."""

    @staticmethod
    def of(weight: Weight) -> "Rotation":
        """Return the rotation of a weight, with its equalisation factors if it has any."""
        rotated = rotated_channels(weight)
        divisors = torch.ones(weight.depth) if weight.equalisation is None else weight.equalisation.clone()
        divisors[:rotated] *= BLOCK
        factors = pad(1 / divisors, (0, -weight.depth % BLOCK), value=1).bfloat16()
        return Rotation(depth=weight.depth, rotated=rotated, input_factors=factors)

    def of_channels(self, start: int, stop: int) -> "Rotation":
        """Return the rotation of some whole blocks of the channels."""
        depth = min(stop, self.depth) - start
        rotated = min(max(self.rotated - start, 0), depth)
        return Rotation(depth=depth, rotated=rotated, input_factors=self.input_factors[start:stop])

    def _mixed(self, rows: torch.Tensor) -> torch.Tensor:
        """Multiply each rotated block by the Hadamard matrix. Doing so twice multiplies it by BLOCK."""
        blocks = rows[..., : self.rotated].unflatten(-1, (self.rotated // BLOCK, BLOCK))
        mixed = (blocks @ _hadamard(BLOCK).to(rows.dtype)).flatten(-2)
        return mixed if self.rotated == rows.shape[-1] else torch.cat([mixed, rows[..., self.rotated :]], -1)

    def _padded(self, rows: torch.Tensor) -> torch.Tensor:
        return pad(rows, (0, -self.depth % BLOCK)) if self.depth % BLOCK else rows

    @cached_property
    def _weight_factors(self) -> torch.Tensor:
        factors = 1 / self.input_factors.double()
        factors[: self.rotated] /= BLOCK
        return factors

    def rotate_input(self, rows: torch.Tensor) -> torch.Tensor:
        """Return rows of the input in the rotated basis."""
        return self._mixed(self._padded(rows) * self.input_factors)

    def restore_input(self, rows: torch.Tensor) -> torch.Tensor:
        """Undo `rotate_input`."""
        return (self._mixed(rows) * self._weight_factors.to(rows.dtype))[..., : self.depth]

    def rotate_weight(self, rows: torch.Tensor) -> torch.Tensor:
        """Return columns of the weight, one to a row, in the rotated basis."""
        return self._mixed(self._padded(rows) * self._weight_factors.to(rows.dtype))

    def restore_weight(self, rows: torch.Tensor) -> torch.Tensor:
        """Undo `rotate_weight`."""
        return (self._mixed(rows) * self.input_factors)[..., : self.depth]
