"""The driver for sort and top-k (sort.h), which finds the first positions of each row in sorted order."""

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index, product
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.steps import Sort
from opcarve.native.ir.values import Value, apply
from opcarve.native.kernels.driver import FLOATS_PER_64_BITS, Driver, launch, pointer


def _expand(step: Sort) -> Buffer:
    def key(*index: Index) -> Value:
        """Return an integer that sorts in ascending order as the element should."""
        value = step.x[index]
        rank = apply("sort_key", value.to(torch.float64)) if value.dtype.is_floating_point else value
        return ~rank.to(torch.int64) if step.descending else rank.to(torch.int64)

    *outer, length = step.x.shape
    keys = compute(step.x.shape, key, pinned=True, dense_axes=1)
    grid = 1, product(outer), step.count
    result = launch(
        "sort",
        grid=grid,
        shape=grid[1:],
        place=lambda _, row, column: (row, column),
        job={"length": length, "row": pointer(grid[:2], keys, lambda _, row: (*unflatten(row, outer), 0))},
        scratch=FLOATS_PER_64_BITS * (length + step.count),  # The heap, and the result.
        flops=0,
        dtype=torch.int64,
    )
    return views.reshape(result, step.shape())


DRIVER = Driver(Sort, _expand)
