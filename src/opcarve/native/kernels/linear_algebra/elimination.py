"""The driver for factorisations and substitution (elimination.h), which works on each matrix in a thread's scratch."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import product
from opcarve.native.ir.offsets import unflatten
from opcarve.native.ir.steps import Elimination
from opcarve.native.kernels.driver import FLOATS_PER_64_BITS, Driver, launch, pointer


def _expand(step: Elimination) -> Buffer:
    *outer, rows, columns = step.x.shape
    matrices = compute(step.x.shape, lambda *index: step.x[index], pinned=True, dense_axes=2)
    count = product(outer)
    return launch(
        "elimination",
        kind=step.method,
        grid=(count, rows, columns),
        shape=step.x.shape,
        place=lambda item, row, column: (*unflatten(item, outer), row, column),
        job={
            "order": step.order,
            "roundoff": step.roundoff,
            "method": f"oc_{step.method}",
            "matrix": pointer((count,), matrices, lambda item: (*unflatten(item, outer), 0, 0)),
        },
        scratch=FLOATS_PER_64_BITS * rows * columns,
        flops=0,
        dtype=torch.float64,
    )


DRIVER = Driver(Elimination, _expand)
