"""The lowering of grouped matrix products, by which a mixture of experts gives each token its expert's weights."""

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, result_of, shared
from opcarve.native.ir.data_sizes import require
from opcarve.native.ir.index import Index, maximum
from opcarve.native.ir.steps import RoutedMatMul
from opcarve.native.ir.values import Value, apply, count, reduce, where
from opcarve.native.lowering.counting import segment_ids
from opcarve.native.lowering.products import matmul
from opcarve.native.lowering.registry import Result, aten, lowers, lowers_foreign


def _row_groups(offsets: Buffer, length: Index) -> Buffer:
    """Return the group of each of `length` rows, after checking the offsets at which the groups end."""
    ends = views.convert(offsets, torch.int64)

    def in_order(group: Index) -> Value:
        return (ends[group] >= 0) & (ends[group] >= ends[maximum(group - 1, 0)]) & (ends[group] <= count(length))

    require(reduce("minimum", ends.shape, in_order), "the groups' offsets fall, or pass the last row")
    return segment_ids(ends, length)


@lowers(aten._grouped_mm.default)
@lowers_foreign("transformers::grouped_mm_fallback")
def grouped_mm(rows: Buffer, matrices: Buffer, offsets: Buffer | None, *, out: Result) -> Buffer:
    """Each group of rows ends at its offset. Rows past the last offset, which torch leaves unset, give zeros."""
    if offsets is None:
        return matmul(rows, matrices, out=out)
    if (rows.rank, matrices.rank) != (2, 3):
        raise Unsupported("only rows in groups, by a stack of matrices, are supported")
    length, groups = rows.shape[0], matrices.shape[0]
    group_of = shared(("groups", offsets, length), lambda: _row_groups(offsets, length))
    routes = compute((length,), lambda row: apply("minimum", group_of[row], groups - 1))
    products = result_of(RoutedMatMul(rows, matrices, routes))
    return compute(out.shape, lambda row, column: where(group_of[row] < groups, products[row, column], 0).to(out.dtype))
