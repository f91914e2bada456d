"""Links typed steps to their weights, and lets everything else that reads a weight read the one stored copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.program import Program
from opcarve.native.ir.steps import Embedding, WeightedStep
from opcarve.native.ir.terms import rewrite
from opcarve.native.ir.values import Value
from opcarve.native.ir.weights import Weight, Weights
from opcarve.native.kernels.formats.halves import obstacle_to
from opcarve.native.kernels.formats.int8 import MIN_QUANTISED_ELEMENTS


def link_weights(programs: Sequence[Program], weights: Weights) -> None:
    """Link each typed step to the weight that it reads, and add those to `weights`.

    A step that reads the transpose of a weight is linked to none. Its driver then takes the operand for an ordinary
    tensor, which `share_constants` reads from the one stored copy.
    """
    steps = [step for program in programs for step in program.steps if isinstance(step, WeightedStep)]
    # A product is slow on the transpose and an embedding is not, so products settle which way a weight lies.
    for step in sorted(steps, key=lambda step: isinstance(step, Embedding)):
        tensor = step.matrices()
        if tensor is None or tensor.numel() == 0:
            continue
        weight = weights.find(tensor)
        is_one_matrix = tensor.dim() == 3 and len(tensor) == 1
        if weight is None and is_one_matrix and (transposed := weights.find(tensor.mT)):
            transposed.allows_rotation = False
            continue
        step.weight = weight or weights.add(tensor)
        step.weight.readers.append(step)
        step.weight.is_exact |= step.exact


@dataclass(frozen=True)
class InWeight:
    """InWeight says that a constant is read from a packed weight, which holds it or its transpose."""

    weight: Weight
    transposed: bool

    @property
    def is_exact(self) -> bool:
        return self.weight.format is None or self.weight.format.exact

    def load(self, load: Load) -> Value:
        """Return the expression that replaces a load of the constant."""
        assert self.weight.format
        column, step = reversed(load.index) if self.transposed else load.index
        return self.weight.format.element_of(self.weight, column, step).to(load.dtype)

    def values(self, constant: torch.Tensor) -> torch.Tensor:
        """Return the constant with the values that the kernels see."""
        assert self.weight.format
        return self.weight.format.rounded_like(self.weight, constant, self.transposed)

    def extra_bytes(self, constant: torch.Tensor) -> int:
        """Return what the constant adds to the weights file."""
        return 0


@dataclass(frozen=True)
class InHalves:
    """InHalves says that a constant is stored by itself, rounded to a 16-bit float. Its methods are `InWeight`'s."""

    dtype: torch.dtype
    is_exact = False

    def load(self, load: Load) -> Value:
        constant = load.buffer.known
        assert constant is not None
        shape, lineage = load.buffer.shape, load.buffer.lineage
        stored = Buffer(shape, self.dtype, "weight", data=lambda: self.values(constant), lineage=lineage)
        return stored[load.index].to(load.dtype)

    def values(self, constant: torch.Tensor) -> torch.Tensor:
        return constant.to(self.dtype)

    def extra_bytes(self, constant: torch.Tensor) -> int:
        return constant.numel() * self.dtype.itemsize


@dataclass(frozen=True)
class ConstantStorage:
    """A ConstantStorage says where loops read each constant from, for the pass, the size budget and verification."""

    weights: Weights
    dtype: torch.dtype | None
    """The type that large float32 constants are rounded to."""

    def of(self, constant: torch.Tensor) -> InWeight | InHalves | None:
        """Return how a constant is stored, or None if it is stored as it is."""
        if constant.dim() == 2:
            for transposed, matrix in ((False, constant), (True, constant.T)):
                if (weight := self.weights.find(matrix.unsqueeze(0))) and weight.format:
                    return InWeight(weight, transposed)
        # Vectors, such as biases and the scales of norms, stay as they are.
        is_large = constant.dim() > 1 and constant.numel() >= MIN_QUANTISED_ELEMENTS
        if self.dtype and is_large and constant.dtype == torch.float32 and not obstacle_to(self.dtype, constant):
            return InHalves(self.dtype)
        return None


def share_constants(program: Program, storage: ConstantStorage) -> None:
    """Let the loops that read a plain constant, as an embedding's do, read it from where `storage` keeps it."""

    def from_storage(term: object) -> object:
        if not isinstance(term, Load) or term.buffer.role != "weight" or term.buffer.known is None:
            return term
        stored = storage.of(term.buffer.known)
        return stored.load(term) if stored else term

    for kernel in program.kernels:
        # A kernel without origins copies a constant that the model returns, which must stay exact.
        if kernel.origins and any(buffer.role == "weight" for buffer in kernel.reads()):
            kernel.rewrite(lambda root: rewrite(root, from_storage))
