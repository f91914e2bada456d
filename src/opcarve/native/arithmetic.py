"""Give each weight one format, and let everything that reads the weight read that one copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.program import Program
from opcarve.native.ir.steps import Embedding, WeightedStep
from opcarve.native.ir.terms import rewrite
from opcarve.native.ir.weights import ByElement, Format, Weight, Weights
from opcarve.native.kernels.formats import EXACT, PRECISIONS
from opcarve.native.kernels.formats.halves import halves_of, obstacle_to
from opcarve.native.kernels.formats.int8 import SMALLEST, Int8Panels
from opcarve.native.kernels.formats.narrow_groups import NarrowGroups
from opcarve.native.kernels.formats.small import Int8RowsForLoops


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """The choices that change how a result is rounded."""

    precision: str = "float32"
    winograd: bool = True
    max_weights: int | None = None
    """In bytes."""
    error_allowance: float = 1.0
    """What int8 convolutions may cost the outputs, in the units of precision/sensitivity.py."""
    has_bfloat16: bool = False
    """Whether a CPU that the build is for may multiply bfloat16 faster than float32."""
    small: bool = False
    """For a core with little memory, one thread and no vectors of floats."""

    @property
    def formats(self) -> tuple[Format, ...]:
        """Those that a weight is offered first."""
        offered = PRECISIONS[self.precision].formats
        return tuple(Int8RowsForLoops() if self.small and isinstance(each, Int8Panels) else each for each in offered)

    @property
    def is_quantised(self) -> bool:
        return self.precision != "float32" or self.max_weights is not None

    @property
    def error_bound(self) -> float | None:
        """The default. A size may take weights down to 4 bits."""
        return PRECISIONS[self.precision if self.max_weights is None else "int4"].error_bound

    @property
    def constants(self) -> torch.dtype | None:
        """What large float32 constants are rounded to."""
        return PRECISIONS[self.precision].constants or (None if self.max_weights is None else torch.float16)

    @property
    def halves(self) -> tuple[ByElement, ...]:
        return halves_of(self.constants) if self.constants else ()


FULL_PRECISION = Arithmetic()


def find_weights(programs: Sequence[Program]) -> Weights:
    """Tie each typed step to the weight that it reads.

    A step that reads the transpose of a weight is tied to none. Its driver then takes the operand for an ordinary
    tensor, which `share_constants` reads from the one stored copy.
    """
    weights = Weights()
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
    return weights


def first_suiting(weight: Weight, formats: Sequence[Format], arithmetic: Arithmetic) -> Format | None:
    """Of `formats`, and after them of the exact ones. What stood in the way of an earlier one is noted."""
    weight.allows_winograd = arithmetic.winograd
    weight.allows_rotation &= not arithmetic.small
    for each in EXACT if weight.is_exact else (NarrowGroups(), *formats, *EXACT):
        if each.suits(weight):
            if not (obstacle := each.obstacle(weight)):
                return each
            weight.note = obstacle
    return None


def choose_formats(weights: Weights, arithmetic: Arithmetic) -> None:
    for weight in weights:
        weight.format = first_suiting(weight, arithmetic.formats, arithmetic)


def is_narrowed(constant: torch.Tensor, dtype: torch.dtype | None) -> bool:
    """Vectors, such as biases and the scales of norms, stay as they are."""
    large = constant.dtype == torch.float32 and constant.dim() > 1 and constant.numel() >= SMALLEST
    return dtype is not None and large and not obstacle_to(dtype, constant)


def share_constants(program: Program, weights: Weights, narrow: torch.dtype | None) -> None:
    """Loops that read a plain constant, as an embedding's do, read the packed weight instead where there is one.

    Other large constants are rounded to `narrow`.
    """

    def from_storage(term: object) -> object:
        if not isinstance(term, Load) or term.buffer.role != "weight" or (constant := term.buffer.known) is None:
            return term
        if twin := weights.packed_twin(constant):
            weight, transposed = twin
            column, step = reversed(term.index) if transposed else term.index
            assert weight.format
            return weight.format.element_of(weight, column, step).to(term.dtype)
        if narrow and is_narrowed(constant, narrow):
            rounded = Buffer(term.buffer.shape, narrow, "weight", data=lambda: constant.to(narrow))
            return rounded[term.index].to(term.dtype)
        return term

    for kernel in program.kernels:
        # One without origins copies a constant that the model returns.
        if kernel.origins and any(buffer.role == "weight" for buffer in kernel.reads()):
            kernel.rewrite(lambda root: rewrite(root, from_storage))
