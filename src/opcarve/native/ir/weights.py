"""Weights, and the formats that they are stored in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index
from opcarve.native.ir.program import Computation
from opcarve.native.ir.values import Value


class Format(ABC):
    """How a weight lies in the weights file."""

    name: str
    dtype: torch.dtype
    """Of the stored buffer."""
    exact = False
    """Whether it loses nothing of a weight that it suits."""

    @abstractmethod
    def suits(self, weight: Weight) -> bool:
        """Whether the weight can be stored so, and all its readers can then read it."""

    def obstacle(self, weight: Weight) -> str | None:
        """What in the values of a weight that it suits keeps it from being stored so. The user is told."""
        return None

    def takes(self, weight: Weight) -> bool:
        return (self.exact or not weight.is_exact) and self.suits(weight) and not self.obstacle(weight)

    def matrices(self, weight: Weight) -> int:
        """How many it is packed as."""
        return len(weight.tensor)

    @abstractmethod
    def shape(self, weight: Weight) -> tuple[int, ...]:
        """Of one packed matrix."""

    @abstractmethod
    def pack(self, weight: Weight) -> torch.Tensor:
        """All its matrices, each of that shape."""

    def element(self, stored: Buffer, column: Index, step: Index) -> Value:
        """The first matrix's element `step` along the depth of a column. Only filters' formats may leave it out."""
        raise NotImplementedError

    def element_of(self, weight: Weight, column: Index, step: Index) -> Value:
        """A format that must know more of a weight than its stored buffer gives this in place of `element`."""
        return self.element(weight.stored, column, step)

    def rounded(self, weight: Weight) -> torch.Tensor:
        """The weight's tensor as the kernels see it. Verification gives the model these numbers."""
        assert self.exact
        return weight.tensor


class ByElement(Format):
    """A format that rounds each element on its own, and so wherever in a weight it lies."""

    def round(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype)

    def rounded(self, weight: Weight) -> torch.Tensor:
        return self.round(weight.tensor)


@dataclass(eq=False)
class Weight:
    """One tensor of the model that typed steps read, however many they are and in whichever entries."""

    tensor: torch.Tensor
    """As [matrices, columns, *depth]."""
    readers: list[Computation] = field(default_factory=list)
    format: Format | None = None
    """None leaves it a plain constant."""
    is_exact: bool = False
    """Whether a reader needs it unrounded."""
    allows_winograd: bool = True
    allows_rotation: bool = True
    """Whether blocks of its channels may be mixed, which makes reading one element slow."""
    equalisation: torch.Tensor | None = None
    """What each step of the depth is multiplied by in a format of blocks, and its input divided by."""
    importance: torch.Tensor | None = None
    """How much an error at each step of the depth matters, once that has been measured."""
    estimated_error: float = 0.0
    """An estimate of what its format costs the model's outputs."""
    note: str | None = None
    """Why it has a wider format than was asked for."""

    @property
    def name(self) -> str:
        """The module that reads it first, or else that line."""
        site = self.readers[0].origins[0].site
        return site.module or str(site)

    @property
    def columns(self) -> int:
        return self.tensor.shape[1]

    @property
    def depth(self) -> int:
        return math.prod(self.tensor.shape[2:])

    @cached_property
    def largest(self) -> float:
        """The size of its largest element, or NaN if it holds one."""
        least, most = self.tensor.detach().aminmax()
        return float(torch.maximum(-least, most))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.largest)

    def bytes_as(self, stored_as: Format | None) -> int:
        if stored_as is None:
            return self.tensor.nbytes
        return stored_as.matrices(self) * math.prod(stored_as.shape(self)) * stored_as.dtype.itemsize

    @cached_property
    def stored(self) -> Buffer:
        chosen = self.format
        assert chosen is not None
        return Buffer(
            (chosen.matrices(self), *chosen.shape(self)), chosen.dtype, "weight", data=lambda: chosen.pack(self)
        )


class Weights:
    """The weights of one build. They are told apart by their contents, since saving a model can untie two names."""

    def __init__(self) -> None:
        self._alike: dict[object, list[Weight]] = {}

    def __iter__(self) -> Iterator[Weight]:
        return (weight for alike in self._alike.values() for weight in alike)

    def find(self, tensor: torch.Tensor) -> Weight | None:
        return next((each for each in self._alike.get(_sketch(tensor), ()) if _same(each.tensor, tensor)), None)

    def packed_twin(self, constant: torch.Tensor) -> tuple[Weight, bool] | None:
        """The packed weight that holds a constant's elements, and whether it holds them transposed."""
        for transposed, matrix in ((False, constant), (True, constant.T)) if constant.dim() == 2 else ():
            if (weight := self.find(matrix.unsqueeze(0))) and weight.format:
                return weight, transposed
        return None

    def add(self, tensor: torch.Tensor) -> Weight:
        weight = Weight(tensor)
        self._alike.setdefault(_sketch(tensor), []).append(weight)
        return weight


def _sketch(tensor: torch.Tensor) -> object:
    """Cheap to take, and seldom the same for two tensors that differ."""
    corner = dtypes.bits_of(tensor[(slice(2),) * tensor.dim()])
    return tensor.shape, tensor.dtype, *corner.flatten().tolist()


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    one_view = a.data_ptr() == b.data_ptr() and a.stride() == b.stride()
    return one_view or torch.equal(dtypes.bits_of(a), dtypes.bits_of(b))
