"""The typed steps that read only activations."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.index import Index
from opcarve.native.ir.program import AttentionBuffers
from opcarve.native.ir.steps.base import TypedStep


@dataclass(eq=False)
class Attention(TypedStep):
    """Computes scaled dot-product attention.

    The key and the value may have fewer heads than the query, as in grouped-query attention. Each of theirs then serves
    consecutive heads of the query.
    """

    query: Buffer
    key: Buffer
    value: Buffer
    mask: Buffer | None
    """A mask of floats is added to the scores. One of bools is false where a key is hidden."""
    batch: Shape
    scale: float = field(kw_only=True)
    earliest: Index | None = field(default=None, kw_only=True)
    latest: Index | None = field(default=None, kw_only=True)
    """Row r sees only the keys from r + earliest to r + latest. Causal attention with no KV cache has `latest=0`."""
    fully_masked_value: float = field(default=0.0, kw_only=True)
    """The result for a query from which every key is hidden. A plain softmax gives NaN."""
    adjacent_rows: bool = field(default=False, kw_only=True)
    """Whether a head's keys already lie one after another in memory, and its values too."""
    in_bfloat16: AttentionBuffers | None = field(default=None, kw_only=True, repr=False)
    """Set if the products are to be computed in bfloat16."""

    def shape(self) -> Shape:
        return *self.batch, self.query.shape[-2], self.value.shape[-1]


@dataclass(eq=False)
class CachedAttention(TypedStep):
    """Computes attention over a paged KV cache, for rows that each have their own sequence and range of keys.

    `lowering/paged_cache.py` describes the pool's layout, and the meaning of the other fields.
    """

    query: Buffer
    """The scaled queries, [rows, heads, key size]."""
    pool: Buffer
    page_tables: Buffer
    """For each sequence, the pages of the pool that hold its tokens."""
    spans: Buffer
    """For each row, its sequence, its first key and the end of its keys."""
    offset: Buffer
    """Its one element says where the layer begins in a page."""
    bias: Buffer | None
    sinks: Buffer | None
    slopes: Buffer | None
    kv_heads: int = field(kw_only=True)
    value_size: int = field(kw_only=True)
    softcap: float = field(kw_only=True)

    def shape(self) -> Shape:
        return *self.query.shape[:2], self.value_size


@dataclass(eq=False)
class Softmax(TypedStep):
    """Computes the softmax along `dim`, or its logarithm."""

    x: Buffer
    dim: int
    logarithm: bool = field(default=False, kw_only=True)


@dataclass(eq=False)
class LayerNorm(TypedStep):
    """Normalises over the last `axes` axes. The scale and the shift are steps of their own."""

    x: Buffer
    axes: int
    epsilon: float


@dataclass(eq=False)
class RmsNorm(TypedStep):
    """Divides each row by `sqrt(mean(row²) + epsilon)`. The scale is a step of its own."""

    x: Buffer
    epsilon: float


@dataclass(eq=False)
class Rotary(TypedStep):
    """Applies a rotary embedding along the last axis: `x * cos + cat(-second half of x, first half of x) * sin`.

    All three operands have the same shape.
    """

    x: Buffer
    cos: Buffer
    sin: Buffer


@dataclass(eq=False)
class Sort(TypedStep):
    """Gives the first `count` positions of a stable argsort of each row. NaN counts as the largest value."""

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
    | qr           | A above a row of zeros                 | R and the Householder vectors packed, above their taus   |
    | reflect      | those vectors beside B, above the taus | Q B in place of B                                        |
    | reflect_back | the same                               | Q's transpose times B                                    |
    """

    x: Buffer
    method: Method
    order: Index
    roundoff: float = field(default=0.0, kw_only=True)
    """A pivot counts as zero if it is less than this fraction of the terms that cancelled to give it."""


@dataclass(eq=False)
class Suppression(TypedStep):
    """Marks the boxes that non-maximum suppression keeps, given them from the best to the worst.

    A box is kept unless its IoU with one that was kept before it is above `threshold`.
    """

    boxes: Buffer
    threshold: float

    def shape(self) -> Shape:
        return self.boxes.shape[:1]

    def dtype(self) -> torch.dtype:
        return torch.bool


@dataclass(eq=False)
class RoiAlign(TypedStep):
    """Cuts each box into bins, and gives each bin the mean of evenly spaced bilinear samples of the box's image."""

    images: Buffer
    boxes: Buffer
    """The corners in pixels, whose centres are whole numbers."""
    owners: Buffer
    """The number of each box's image."""
    bins: Shape
    samples: int = field(kw_only=True)
    """How many samples lie along each side of a bin. If this is not positive, there is one for each pixel."""
    min_side: float = field(kw_only=True)
    """A box with a shorter side is widened to this."""

    def shape(self) -> Shape:
        return self.boxes.shape[0], self.images.shape[1], *self.bins
