"""Give each weight one format, and let everything that reads the weight read that one copy."""

from collections.abc import Sequence
from dataclasses import dataclass

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.program import Program
from opcarve.native.ir.steps import Embedding, WeightedStep
from opcarve.native.ir.terms import rewrite
from opcarve.native.ir.weights import Weight, Weights
from opcarve.native.kernels.formats import FULL, PRECISIONS
from opcarve.native.kernels.formats.winograd import Winograd


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """The choices that change how a result is rounded."""

    precision: str = "float32"
    winograd: bool = True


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
        if weight is None and (tensor.dim() != 3 or len(tensor) != 1 or weights.find(tensor.mT) is None):
            weight = weights.add(tensor)
        if weight:
            step.weight = weight
            weight.readers.append(step)
    return weights


def choose_formats(weights: Weights, arithmetic: Arithmetic) -> None:
    offered = [*PRECISIONS[arithmetic.precision], *FULL]
    allowed = [each for each in offered if arithmetic.winograd or not isinstance(each, Winograd)]
    for weight in weights:
        weight.format = next((each for each in allowed if each.suits(weight)), None)


def _packed_twin(constant: Buffer, weights: Weights) -> tuple[Weight, bool] | None:
    """The packed weight that holds a constant's elements, and whether it holds them transposed."""
    if constant.role != "weight" or constant.known is None or constant.rank != 2:
        return None
    for transposed, matrix in ((False, constant.known), (True, constant.known.T)):
        if (weight := weights.find(matrix.unsqueeze(0))) and weight.format:
            return weight, transposed
    return None


def share_constants(program: Program, weights: Weights) -> None:
    """Loops that read a plain constant, as an embedding's do, read the packed weight instead where there is one."""

    def from_packed(term: object) -> object:
        if not isinstance(term, Load) or not (twin := _packed_twin(term.buffer, weights)):
            return term
        weight, transposed = twin
        column, step = reversed(term.index) if transposed else term.index
        assert weight.format
        return weight.format.element(weight.stored, column, step).to(term.dtype)

    for kernel in program.kernels:
        if any(buffer.role == "weight" for buffer in kernel.reads()):
            kernel.rewrite(lambda root: rewrite(root, from_packed))
