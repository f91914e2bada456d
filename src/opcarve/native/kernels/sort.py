"""The first positions of each row in sorted order (csrc/sort.h)."""

import torch

from opcarve.native.ir import views
from opcarve.native.ir.index import Index, loops, positions, product, unflatten
from opcarve.native.ir.program import Buffer, Store, Template, add, compute
from opcarve.native.ir.values import Load, Value, apply
from opcarve.native.kernels.tiles import pointer

POSITIONS = Buffer((), torch.int64, "tile")


def sorted_positions(x: Buffer, count: Index, descending: bool) -> Buffer:
    """Stable, along the last axis. NaN is the largest value."""

    def key(*index: Index) -> Value:
        value = x[index]
        rank = apply("sort_key", value.to(torch.float64)) if x.dtype.is_floating_point else value
        return ~rank.to(torch.int64) if descending else rank.to(torch.int64)

    *outer, length = x.shape
    keys = compute(x.shape, key, pinned=True, dense_axes=1)
    out = Buffer((product(outer), count), torch.int64)
    variables = loops((1, *out.shape))
    rows = pointer((1, out.shape[0]), keys, lambda _, row: (*unflatten(row, outer), 0))
    store = Store(variables, out, positions(variables[1:]), Load(POSITIONS, variables[1:]))
    job = {"batches": 1, "rows": out.shape[0], "columns": count, "length": length}
    add(Template(store, driver="sort", job={**job, "row": rows}, scratch=2 * (length + count)))
    return views.reshape(out, (*outer, count))
