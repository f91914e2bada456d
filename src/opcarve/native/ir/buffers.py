"""The IR's tensors, and the values that are loaded from them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import torch

from opcarve.native.ir.index import Index, Var, product
from opcarve.native.ir.lookups import lookups_in_empty
from opcarve.native.ir.offsets import flatten, recombined
from opcarve.native.ir.terms import substitute
from opcarve.native.ir.values import Value, branch, constant, ordered

Shape = tuple[Index, ...]
Role = Literal["temporary", "input", "output", "weight", "state", "tile", "size"]


@dataclass(frozen=True, kw_only=True)
class Patch:
    """Says that a tensor is `base` with `values` written over a part, so that a pass can do that in place."""

    base: Buffer
    values: Buffer
    place: Callable[[Sequence[Index]], Shape]
    """Maps an index of `values` to the index of `base` that it overwrites."""


@dataclass(eq=False)
class Buffer:
    """A tensor. Most never reach memory: fusion replaces their loads by the expressions that define them.

    Its role says where it lives, and which traits it may have:

    | Role          | Lives in                   | Traits                                                   |
    |---------------|----------------------------|----------------------------------------------------------|
    | temporary     | the arena, or nowhere      | `order` or `pinned`; `dense_axes` if pinned; `alias`;    |
    |               |                            | `known`; `zero_padding`; `patch`; `gathered_from`;         |
    |               |                            | `watched`                                                |
    | input, output | the caller's memory        | none                                                     |
    | weight        | the weights file           | `data` always; `known` unless it is packed; `lineage`    |
    | state         | the context                | `data` always                                            |
    | tile          | a driver's scratch         | none                                                     |
    | size          | the context's sizes        | none                                                     |

    A temporary or an output whose size depends on the data is allocated by the context during the run instead.
    """

    shape: Shape
    dtype: torch.dtype
    role: Role = "temporary"
    _: KW_ONLY
    data: Callable[[], torch.Tensor] | None = field(default=None, repr=False)
    """Gives the contents. It is called only when the weights are written, so packed copies never pile up."""
    lineage: Hashable = field(default=None, repr=False)
    """What the contents follow from, if training changes them. Equal contents are stored once only if this is equal."""
    order: tuple[int, ...] | None = None
    """The axes from slowest to fastest in memory. None leaves the choice to the layout pass."""
    pinned: bool = False
    """Whether it must exist in memory, in row-major order. Only such a temporary may be written by several steps."""
    watched: bool = False
    """Whether verification reads it. If so it must exist in memory, in any order."""
    dense_axes: int | None = None
    """For a driver's operand, how many of its last axes must be contiguous."""
    alias: tuple[tuple[Var, ...], Load] | None = field(default=None, repr=False)
    """Set by a pass when the elements lie in another buffer: a variable for each axis, and where that element is."""
    known: torch.Tensor | None = field(default=None, repr=False)
    """The value, if it is known while building."""
    zero_padding: tuple[Buffer, Shape] | None = field(default=None, repr=False)
    """Set when this is another buffer with zeros around it: that buffer, and how many come before it on each axis."""
    patch: Patch | None = field(default=None, repr=False)
    """Set when this is another buffer with a part replaced."""
    gathered_from: tuple[Buffer, Buffer] | None = field(default=None, repr=False)
    """Set when this is a choice of matrices from a known stack, such as of experts: the stack, and their numbers."""

    def __post_init__(self) -> None:
        self.check_traits()

    def check_traits(self) -> None:
        """Assert that the buffer has only the traits that its role allows."""
        assert (self.data is not None) == (self.role in ("weight", "state")), "weights and state, alone, have data"
        assert self.known is None or self.role in ("temporary", "weight"), f"a {self.role} is not known"
        if self.order or self.pinned or self.alias or self.zero_padding or self.patch:
            assert self.role == "temporary", f"the layout of a {self.role} is fixed"
        assert not (self.order and self.pinned), "a pinned buffer is row-major"
        assert self.dense_axes is None or self.pinned, "a driver's operand is pinned"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Index:
        """The number of elements."""
        return product(self.shape)

    def __getitem__(self, index: Index | Sequence[Index]) -> Value:
        index = index if isinstance(index, Sequence) else (index,)
        if self.count == 0:
            return constant(0, self.dtype)
        element: Value = Load(self, tuple(index))
        for position in lookups_in_empty(index):
            # A failed lookup reads element 0 until its kernel ends, and an empty axis has no such element.
            element = branch(ordered(1, position.size), element, constant(position, self.dtype))
        return element

    def locate(self, index: Sequence[Index]) -> tuple[Buffer, Index]:
        """Return the buffer that stores an element, and the element's offset in it."""
        if self.alias:
            variables, load = self.alias
            return load.buffer.locate(substitute(load.index, dict(zip(variables, index, strict=True))))
        order = self.order or range(self.rank)
        return self, flatten([index[axis] for axis in order], [self.shape[axis] for axis in order])

    @property
    def storage(self) -> Buffer:
        """The buffer that holds the elements, at the end of any chain of aliases."""
        return self.alias[1].buffer.storage if self.alias else self


@dataclass(frozen=True, eq=False)
class Load(Value):
    """One element of a buffer."""

    buffer: Buffer
    index: tuple[Index, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def address(self) -> Index:
        """The element's offset in the buffer that stores it."""
        return recombined(self.buffer.locate(self.index)[1])
