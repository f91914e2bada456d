"""Typed steps: what is computed, and nothing of how.

A step's operands may have any dtype that its operator takes. What it computes is not yet rounded: from 16-bit
floats, it gives float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.program import AttentionBuffers, Computation
from opcarve.native.ir.weights import Format, Weight


@dataclass(eq=False)
class TypedStep(Computation):
    def shape(self) -> Shape:
        """Of the result. Most steps keep their first operand's."""
        return self.reads()[0].shape

    def dtype(self) -> torch.dtype:
        return dtypes.computed_in(self.reads()[0].dtype)

    @cached_property
    def out(self) -> Buffer:
        return Buffer(self.shape(), self.dtype())

    def reads(self) -> list[Buffer]:
        return [each for name, each in vars(self).items() if isinstance(each, Buffer) and name != "out"]


@dataclass(frozen=True, kw_only=True)
class QuantizedInput:
    """How a driver rounds what it multiplies by a weight, so that verification can round it alike."""

    buffer: Buffer
    """Where the rounded values lie."""
    decode: Callable[[torch.Tensor, torch.Size], torch.Tensor]
    """From that buffer's contents, and the input's shape, to floats in the input's order."""
    steps: Callable[[torch.Tensor], torch.Tensor]
    """From the input to how far apart the values are that each element may be rounded to. Zero is one of them."""
    by_element: bool = False
    """Otherwise a row's elements share scales, and an infinity or a NaN makes the whole row NaN."""
    rotate: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    """Takes the input to the basis in which it is rounded. `decode` and `steps` work in that basis."""
    restore: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    """The inverse of `rotate`."""


@dataclass(eq=False)
class WeightedStep(TypedStep):
    """A step with an operand that is usually a weight, and is then stored in a format of its own."""

    weight: Weight | None = field(default=None, kw_only=True)
    """Set by the `formats` pass."""
    exact: bool = field(default=False, kw_only=True)
    """The weight is part of an algorithm, as a Fourier transform's matrix is, and is never rounded."""
    quantized_input: QuantizedInput | None = field(default=None, kw_only=True)
    """Set by its driver."""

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
        """That operand, if it is known, as a view of shape [matrices, columns, *depth].

        A column is what one output channel, or one token of an embedding, reads."""
        raise NotImplementedError


@dataclass(eq=False)
class MatMul(WeightedStep):
    """[..., rows, depth] by [..., depth, columns], both broadcast to `batch`."""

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
    """Each row of [rows, depth] by the one of [matrices, depth, columns] that `routes` has for it."""

    left: Buffer
    right: Buffer
    routes: Buffer

    def shape(self) -> Shape:
        return self.left.shape[0], self.right.shape[2]

    def matrices(self) -> torch.Tensor | None:
        return None if self.right.known is None else self.right.known.mT


@dataclass(frozen=True)
class Window:
    """A sliding window; each field has one entry for each spatial axis."""

    size: Sequence[Index]
    stride: Sequence[Index]
    before: Sequence[Index]
    dilation: Sequence[Index]

    def source(self, position: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
        """The input position under a tap of the window at an output position."""
        axes = zip(position, tap, self.stride, self.before, self.dilation, strict=True)
        return [at * stride - before + offset * dilation for at, offset, stride, before, dilation in axes]


@dataclass(frozen=True, kw_only=True)
class TransposedPart:
    """Marks one of the plain convolutions that make up a transposed one."""

    siblings: "list[Convolution]"
    """All of them, this one included. They read the same image."""
    arrange: Callable[[torch.Tensor], torch.Tensor]
    """From the model's filters to this one's."""


@dataclass(eq=False)
class Convolution(WeightedStep):
    """[batch, channels, ...] by [outputs, channels / groups, ...], with zeros around the image."""

    image: Buffer
    filters: Buffer
    window: Window
    groups: int
    area: Shape
    """The result's spatial sizes."""
    part: TransposedPart | None = field(default=None, kw_only=True, repr=False)

    @property
    def siblings(self) -> "list[Convolution]":
        """The steps that the model's one convolution became."""
        return self.part.siblings if self.part else [self]

    def shape(self) -> Shape:
        return self.image.shape[0], self.filters.shape[0], *self.area

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.filters.shape[1] == 1 and len(self.area) <= 2

    @property
    def pixels(self) -> Index:
        return self.image.shape[0] * product(self.area)

    def matrices(self) -> torch.Tensor | None:
        """One for each group, channels last. Depthwise filters are the columns of a single matrix."""
        if (known := self.filters.known) is None:
            return None
        return torch.unflatten(known, 0, (1 if self.is_depthwise else self.groups, -1)).movedim(2, -1)


@dataclass(eq=False)
class Embedding(WeightedStep):
    """The rows of `table` at `ids`. One that is out of range fails the run."""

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


@dataclass(eq=False)
class Attention(TypedStep):
    """Scaled dot-product attention. With fewer heads than the query, each of theirs serves a run of the query's."""

    query: Buffer
    key: Buffer
    value: Buffer
    mask: Buffer | None
    """Added to the scores; or, if it is of bools, false where a key is hidden."""
    batch: Shape
    scale: float = field(kw_only=True)
    earliest: Index | None = field(default=None, kw_only=True)
    latest: Index | None = field(default=None, kw_only=True)
    """Row r sees only the keys from r + earliest to r + latest. Causal attention without a past has `latest=0`."""
    fully_masked_value: float = field(default=0.0, kw_only=True)
    """The result for a query from which every key is hidden. A plain softmax gives NaN."""
    adjacent_rows: bool = field(default=False, kw_only=True)
    """A head's keys already lie one after another in memory, and so do its values."""
    in_bfloat16: AttentionBuffers | None = field(default=None, kw_only=True, repr=False)
    """Set if it is to multiply in bfloat16."""

    def shape(self) -> Shape:
        return *self.batch, self.query.shape[-2], self.value.shape[-1]


Cell = Literal["lstm", "gru", "tanh", "relu"]


@dataclass(eq=False)
class Recurrent(WeightedStep):
    """One layer of an LSTM, a GRU or a plain RNN. A second direction runs from the last time to the first.

    The result is [times + 1, sequences, directions, units]: the hidden state at each time, and then an LSTM's last
    cell. Without a projection a hidden state's width is `units`; with one, the rest of its row means nothing.
    """

    inputs: Buffer
    """The inputs' share of the gates, with the biases: [times, sequences, directions, gates × units]."""
    weights: Buffer
    """[directions, gates × units, width]"""
    first_hidden: Buffer = field(kw_only=True)
    """[directions, sequences, width]"""
    first_cell: Buffer | None = field(kw_only=True)
    bias: Buffer | None = field(kw_only=True)
    """A GRU's recurrent bias of its last gate: [directions, units]."""
    projection: Buffer | None = field(kw_only=True)
    """[directions, width, units]"""
    cell: Cell = field(kw_only=True)

    @property
    def units(self) -> Index:
        return (self.first_cell or self.first_hidden).shape[2]

    def shape(self) -> Shape:
        return self.inputs.shape[0] + 1, *self.inputs.shape[1:3], self.units

    def matrices(self) -> torch.Tensor | None:
        return self.weights.known


@dataclass(eq=False)
class Softmax(TypedStep):
    x: Buffer
    dim: int
    logarithm: bool = field(default=False, kw_only=True)


@dataclass(eq=False)
class LayerNorm(TypedStep):
    """Over the last `axes` axes, without the scale and the shift."""

    x: Buffer
    axes: int
    epsilon: float


@dataclass(eq=False)
class RmsNorm(TypedStep):
    """Each row over the root of its mean square plus `epsilon`, without the scale."""

    x: Buffer
    epsilon: float


@dataclass(eq=False)
class Rotary(TypedStep):
    """`x * cos + cat(-second half of x, first half of x) * sin`, along the last axis. All three have one shape."""

    x: Buffer
    cos: Buffer
    sin: Buffer


@dataclass(eq=False)
class Sort(TypedStep):
    """The first `count` positions of each row in stable order. NaN is the largest value."""

    x: Buffer
    count: Index
    descending: bool = field(kw_only=True)

    def shape(self) -> Shape:
        return *self.x.shape[:-1], self.count

    def dtype(self) -> torch.dtype:
        return torch.int64


Method = Literal["lu", "cholesky", "substitute", "qr", "reflect", "reflect_back"]


@dataclass(eq=False)
class Elimination(TypedStep):
    """Works through the first `order` columns of each float64 matrix, and leaves the result in the matrix's place.

    | Method       | Takes                                  | Leaves                                                   |
    |--------------|----------------------------------------|----------------------------------------------------------|
    | lu           | A above a row of zeros                 | L and U packed, above the pivots counted from 1          |
    | cholesky     | A's lower triangle                     | L; it stops at a diagonal entry that is not positive     |
    | substitute   | a lower triangle beside B              | the solution in place of B                               |
    | qr           | A above a row of zeros                 | R and the reflections' vectors packed, above their sizes |
    | reflect      | those vectors beside B, above the same | Q B in place of B                                        |
    | reflect_back | the same                               | Q's transpose times B                                    |
    """

    x: Buffer
    method: Method
    order: Index
    roundoff: float = field(default=0.0, kw_only=True)
    """A pivot that is less than this share of the terms that it was left over from counts as zero."""


@dataclass(eq=False)
class Suppression(TypedStep):
    """Which of the boxes, best first, survive: none that survived before it has an IoU with it above `threshold`."""

    boxes: Buffer
    threshold: float

    def shape(self) -> Shape:
        return self.boxes.shape[:1]

    def dtype(self) -> torch.dtype:
        return torch.bool


@dataclass(eq=False)
class RoiAlign(TypedStep):
    """Each box, in the image that owns it, is cut into bins. A bin is the mean of a grid of bilinear samples."""

    images: Buffer
    boxes: Buffer
    """In pixels, whose centres are whole numbers."""
    owners: Buffer
    bins: Shape
    samples: int = field(kw_only=True)
    """Along each side of a bin. If it is not positive, one for each pixel."""
    min_side: float = field(kw_only=True)

    def shape(self) -> Shape:
        return self.boxes.shape[0], self.images.shape[1], *self.bins
