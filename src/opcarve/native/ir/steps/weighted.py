"""The typed steps that read a weight, which may be stored in a format of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.steps.base import TypedStep
from opcarve.native.ir.weights import Format, Weight


@dataclass(frozen=True, kw_only=True)
class QuantizedInput:
    """How a driver quantises the activations that it multiplies by a weight, so that verification can do the same."""

    buffer: Buffer
    """The buffer that holds the quantised values."""
    decode: Callable[[torch.Tensor, torch.Size], torch.Tensor]
    """Turns that buffer's contents, given the input's shape, into floats in the input's order."""
    steps: Callable[[torch.Tensor], torch.Tensor]
    """Gives, for each element of the input, the spacing of the values that it may become. Zero is such a value."""
    by_element: bool = False
    """Whether each element is rounded on its own. If not, a row shares scales, and an infinity or a NaN in it makes the
    whole row NaN."""
    rotate: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    """Takes the input to the basis in which it is quantised. `decode` and `steps` work in that basis."""
    restore: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    """The inverse of `rotate`."""


@dataclass(eq=False)
class WeightedStep(TypedStep):
    """A step with an operand that is usually a weight."""

    weight: Weight | None = field(default=None, kw_only=True)
    """The weight, once formats have been chosen. It stays None if the operand is computed at run time."""
    exact: bool = field(default=False, kw_only=True)
    """Whether the weight is part of an algorithm, as a Fourier transform's matrix is, and must never be quantised."""
    quantized_input: QuantizedInput | None = field(default=None, kw_only=True)
    """Set by a driver that quantises the step's other operand."""

    @property
    def format(self) -> Format | None:
        return self.weight.format if self.weight else None

    @property
    def packed(self) -> Buffer | None:
        """The weight as its format stores it."""
        return self.weight.stored if self.weight and self.format else None

    @property
    def weight_operand(self) -> Buffer:
        return self.reads()[1]

    def matrices(self) -> torch.Tensor | None:
        """Return the weight operand, if it is known, as a view of shape [matrices, columns, *depth].

        A column is what one output channel, or one token of an embedding, reads.
        """
        raise NotImplementedError


@dataclass(eq=False)
class MatMul(WeightedStep):
    """Multiplies [..., rows, depth] by [..., depth, columns], with both broadcast to `batch`."""

    left: Buffer
    right: Buffer
    batch: Shape

    def shape(self) -> Shape:
        return *self.batch, self.left.shape[-2], self.right.shape[-1]

    def matrices(self) -> torch.Tensor | None:
        known = self.right.known
        return None if known is None else known.mT.unsqueeze(0).flatten(0, -3)


@dataclass(eq=False)
class RoutedMatMul(WeightedStep):
    """Multiplies each row of [rows, depth] by the one of [matrices, depth, columns] that `routes` names for it."""

    left: Buffer
    right: Buffer
    routes: Buffer

    def shape(self) -> Shape:
        return self.left.shape[0], self.right.shape[2]

    def matrices(self) -> torch.Tensor | None:
        return None if self.right.known is None else self.right.known.mT


@dataclass(frozen=True)
class Window:
    """A sliding window of a convolution or a pooling. Each field has one item for each spatial axis."""

    size: Sequence[Index]
    stride: Sequence[Index]
    before: Sequence[Index]
    """The padding before the first element. What follows the last is implied by the result's size."""
    dilation: Sequence[Index]

    def source(self, position: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
        """Return the input position under one tap of the window, at an output position."""
        axes = zip(position, tap, self.stride, self.before, self.dilation, strict=True)
        return [at * stride - before + offset * dilation for at, offset, stride, before, dilation in axes]


@dataclass(frozen=True, kw_only=True)
class TransposedPart:
    """Marks one of the plain convolutions that make up a transposed one."""

    siblings: "list[Convolution]"
    """All of those convolutions, this one included. They read the same image."""
    arrange: Callable[[torch.Tensor], torch.Tensor]
    """Turns the model's filters into this convolution's."""


@dataclass(eq=False)
class Convolution(WeightedStep):
    """Convolves a zero-padded [batch, channels, ...] with filters of shape [outputs, channels / groups, ...]."""

    image: Buffer
    filters: Buffer
    window: Window
    groups: int
    area: Shape
    """The result's spatial sizes."""
    part: TransposedPart | None = field(default=None, kw_only=True, repr=False)

    @property
    def siblings(self) -> "list[Convolution]":
        """All the steps that the model's one convolution became."""
        return self.part.siblings if self.part else [self]

    def shape(self) -> Shape:
        return self.image.shape[0], self.filters.shape[0], *self.area

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.filters.shape[1] == 1 and len(self.area) <= 2

    @property
    def pixels(self) -> Index:
        """The number of output positions in the whole batch."""
        return self.image.shape[0] * product(self.area)

    def matrices(self) -> torch.Tensor | None:
        """Return a matrix for each group, channels last. Depthwise filters are the columns of a single matrix."""
        if (known := self.filters.known) is None:
            return None
        return torch.unflatten(known, 0, (1 if self.is_depthwise else self.groups, -1)).movedim(2, -1)


@dataclass(eq=False)
class Embedding(WeightedStep):
    """Gathers the rows of `table` at `ids`. An id that is out of range fails the run."""

    table: Buffer
    ids: Buffer

    def shape(self) -> Shape:
        return *self.ids.shape, self.table.shape[1]

    def dtype(self) -> torch.dtype:
        return self.table.dtype

    @property
    def weight_operand(self) -> Buffer:
        return self.table

    def matrices(self) -> torch.Tensor | None:
        return None if self.table.known is None else self.table.known.unsqueeze(0)


Cell = Literal["lstm", "gru", "tanh", "relu"]


@dataclass(eq=False)
class Recurrent(WeightedStep):
    """Runs one layer of an LSTM, a GRU or a plain RNN. A second direction runs from the last time to the first.

    The result is [times + 1, sequences, directions, units]: the hidden state at each time, and then an LSTM's last
    cell. Without a projection a hidden state's width is `units`; with one, the rest of its row means nothing.
    """

    inputs: Buffer
    """The inputs' share of the gates, with the biases, as [times, sequences, directions, gates × units]."""
    weights: Buffer
    """The recurrent weights, as [directions, gates × units, width]."""
    first_hidden: Buffer = field(kw_only=True)
    """The initial hidden state, as [directions, sequences, width]."""
    first_cell: Buffer | None = field(kw_only=True)
    bias: Buffer | None = field(kw_only=True)
    """A GRU's recurrent bias of its last gate, as [directions, units]."""
    projection: Buffer | None = field(kw_only=True)
    """An LSTM's projection of its hidden state, as [directions, width, units]."""
    cell: Cell = field(kw_only=True)

    @property
    def units(self) -> Index:
        return (self.first_cell or self.first_hidden).shape[2]

    def shape(self) -> Shape:
        times, sequences, directions, _ = self.inputs.shape
        return times + 1, sequences, directions, self.units

    def matrices(self) -> torch.Tensor | None:
        return self.weights.known
