"""Weights, and the interface of the formats that they are stored in. The formats are in `kernels/formats/`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from opcarve.common.torch_private.programs import start_of
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.lineage import Lineages
from opcarve.native.ir.program import Computation
from opcarve.native.ir.values import Value

PART_ELEMENTS = 1 << 19


class Format(ABC):
    """A Format says how a weight is laid out in the weights file.

    The compiler asks a format all that it needs to know, and never tests its class. Only the driver that is written
    for a format does.
    """

    name: str
    dtype: torch.dtype
    """The type of the stored buffer's elements."""
    exact = False
    """Whether it loses nothing of a weight that it suits."""
    is_elementwise = False
    """Whether it rounds each element on its own, so that the result does not depend on the weight's arrangement."""
    quantises_rows = False
    """Whether its driver quantises each row of the input to 8 bits at run time, with one scale for the row."""
    reads_codes = False
    """Whether its driver reads an input that is already quantised, with parameters that are fixed in the build."""

    @abstractmethod
    def suits(self, weight: Weight) -> bool:
        """Return whether the weight's shape and type fit this format, and all its readers can read it."""

    def obstacle(self, weight: Weight) -> str | None:
        """Return what in the values of a weight that it suits rules this format out, in words for the user."""
        return None

    def takes(self, weight: Weight) -> bool:
        """Return whether the weight may be stored in this format, all things considered."""
        return (self.exact or not weight.is_exact) and self.suits(weight) and not self.obstacle(weight)

    def matrix_count(self, weight: Weight) -> int:
        """Return how many matrices the weight is packed as."""
        return len(weight.tensor)

    @abstractmethod
    def shape(self, weight: Weight) -> tuple[int, ...]:
        """Return the shape of one packed matrix."""

    @abstractmethod
    def pack(self, weight: Weight) -> torch.Tensor:
        """Return all the weight's packed matrices."""

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        """Return the expression that reads element `step` of a column of the first matrix, for plain loops.

        Only a format for convolutions' filters may leave this out.
        """
        raise NotImplementedError

    def element_of(self, weight: Weight, column: Index, step: Index) -> Value:
        """Return the same as `element`. A format overrides this instead if it needs more than the stored buffer."""
        return self.element(weight.stored, column, step)

    def rounded(self, weight: Weight) -> torch.Tensor:
        """Return the weight's tensor with the values that the kernels see."""
        assert self.exact
        return weight.tensor

    def rounded_like(self, weight: Weight, constant: torch.Tensor, transposed: bool) -> torch.Tensor:
        """Return the values that the kernels see, arranged as the model's `constant` is, for verification.

        The constant is the weight's one matrix, or if `transposed`, that matrix's transpose.
        """
        matrix = self.rounded(weight)[0]
        return matrix.T if transposed else matrix

    def settle(self, weight: Weight) -> None:  # noqa: B027 - Most formats need nothing.
        """Change what the weight allows its drivers to do, now that this format has been chosen for it."""

    def offered_without_simd(self) -> Format:
        """Return the format that a precision offers in place of this one on a microcontroller."""
        return self

    def stored_without_simd(self, weight: Weight) -> Format | None:
        """Return how a microcontroller stores a weight for which this format was chosen. None is a plain constant."""
        return self


class ElementwiseFormat(Format):
    """An ElementwiseFormat rounds each element on its own, wherever in the weight it lies."""

    is_elementwise = True

    def round(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return any tensor with its elements rounded to the values that this format holds."""
        return tensor.to(self.dtype)

    def rounded(self, weight: Weight) -> torch.Tensor:
        return self.round(weight.tensor)

    def rounded_like(self, weight: Weight, constant: torch.Tensor, transposed: bool) -> torch.Tensor:
        return self.round(constant)


@dataclass(eq=False)
class Weight:
    """A Weight is one tensor of the model that typed steps read, however many they are and in whichever entries."""

    tensor: torch.Tensor
    """The values as [matrices, columns, *depth]. A column is what one output channel reads."""
    readers: list[Computation] = field(default_factory=list)
    format: Format | None = None
    """How it is stored. With None it stays a plain constant."""
    is_exact: bool = False
    """Whether a reader needs it unrounded."""
    allows_winograd: bool = True
    allows_rotation: bool = True
    """Whether blocks of its channels may be mixed, which makes reading one element slow."""
    equalisation: torch.Tensor | None = None
    """The factor of each input channel in a block format. The weight is multiplied by it, and the input divided."""
    importance: torch.Tensor | None = None
    """The model's sensitivity to an error in each input channel, once calibration has measured it."""
    estimated_error: float = 0.0
    """What its format costs the model's outputs, in the units of precision/sensitivity.py."""
    note: str | None = None
    """Why it has a wider format than was asked for."""
    packed: torch.Tensor | None = None
    """Its packed matrices, if it was rounded before the file is written. Otherwise its format packs it then."""

    @property
    def name(self) -> str:
        """The name of the module that reads it first, or else that line of the model."""
        site = self.readers[0].origins[0].site
        return site.module or str(site)

    @property
    def columns(self) -> int:
        return self.tensor.shape[1]

    @property
    def depth(self) -> int:
        """The number of elements in a column."""
        return math.prod(self.tensor.shape[2:])

    @cached_property
    def max_abs(self) -> float:
        """The largest magnitude among its elements, or NaN if it holds one."""
        extremes = [float(extreme) for columns in self.in_parts() for extreme in columns.aminmax()]
        return float(torch.tensor(extremes, dtype=torch.float64).abs().max())

    def in_parts(self, elements: int = PART_ELEMENTS, multiple: int = 1) -> tuple[torch.Tensor, ...]:
        """Split the tensor into a `multiple` of columns at a time, so that work on a large one stays in cache."""
        columns = max(1, elements // (len(self.tensor) * self.depth * multiple)) * multiple
        return torch.split(self.tensor.detach(), columns, 1)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.max_abs)

    def bytes_as(self, stored_as: Format | None) -> int:
        """Return the bytes that it would take in a format."""
        if stored_as is None:
            return self.tensor.nbytes
        return stored_as.matrix_count(self) * math.prod(stored_as.shape(self)) * stored_as.dtype.itemsize

    @cached_property
    def stored(self) -> Buffer:
        """The buffer of its packed matrices. The format must not change once this has been asked for."""
        stored_as = self.format
        assert stored_as is not None
        shape = stored_as.matrix_count(self), *stored_as.shape(self)

        def data() -> torch.Tensor:
            return stored_as.pack(self) if self.packed is None else self.packed

        return Buffer(shape, stored_as.dtype, "weight", data=data, lineage=self)


class Weights:
    """Weights holds those of one build. It tells learned tensors apart by their lineage, and others by content."""

    def __init__(self, lineages: Lineages) -> None:
        self.lineages = lineages
        self._in_order: list[Weight] = []
        self._by_fingerprint: dict[object, list[Weight]] = {}

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._in_order)

    def find(self, tensor: torch.Tensor) -> Weight | None:
        """Return the weight that is this tensor, if there is one."""
        candidates = self._by_fingerprint.get(self.lineages.of(tensor) or _fingerprint(tensor), ())
        return next((weight for weight in candidates if _are_identical(weight.tensor, tensor)), None)

    def add(self, tensor: torch.Tensor) -> Weight:
        weight = Weight(tensor)
        self._in_order.append(weight)
        self._by_fingerprint.setdefault(self.lineages.of(tensor) or _fingerprint(tensor), []).append(weight)
        return weight


def _fingerprint(tensor: torch.Tensor) -> object:
    """Return a key that is cheap to compute, and seldom the same for two tensors that differ."""
    corner = dtypes.bits_of(tensor[(slice(2),) * tensor.dim()])
    return tensor.shape, tensor.dtype, *corner.flatten().tolist()


def _are_identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_same_view = start_of(a) == start_of(b) and a.stride() == b.stride()
    return is_same_view or torch.equal(dtypes.bits_of(a), dtypes.bits_of(b))
