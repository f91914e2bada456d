"""Sends a loop that reads a tensor across its layout through tiles, which transpose.h transposes in registers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from opcarve.native import headers
from opcarve.native.ir import lanes
from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Index, Var, example, loops, positions, product
from opcarve.native.ir.lookups import Lookup
from opcarve.native.ir.offsets import stride, unflatten
from opcarve.native.ir.program import DriverCall, Map, Pointer, Program, Store
from opcarve.native.ir.terms import rewrite, substitute, walk
from opcarve.native.ir.values import Branch, Reduce

_SCRATCH_FLOATS = headers.constants("transpose.h")["OC_TRANSPOSED_FLOATS"]
_MIN_SIDE = 8
_MIN_ELEMENTS = 2048


def _extent(variables: Iterable[Var]) -> Index:
    return product(variable.extent for variable in variables)


def _contiguous(variables: Sequence[Var], address: Index) -> list[Var]:
    """Return the variables that together count along the address by ones, the fastest last."""
    run: list[Var] = []
    while next_slower := [variable for variable in variables if stride(address, variable) == _extent(run)]:
        run.insert(0, next_slower[0])
    return run


def _through_tiles(step: Map, load: Load, groups: Sequence[Sequence[Var]]) -> DriverCall | None:
    """Return the driver call for a loop whose variables are joined in `groups`, as batch, row and column.

    The result is None unless the loop's result and all its other operands then lie along a row of the tile.
    """
    store = step.store
    grid = loops(map(_extent, groups))
    batch, row, column = grid
    in_grid: dict[Var, Index] = {}
    for joined, group in zip(positions(grid), groups, strict=True):
        in_grid |= zip(group, unflatten(joined, [variable.extent for variable in group]), strict=True)
    tile = Load(Buffer((), torch.float32, "tile"), (row, column))
    source = substitute(load, in_grid)
    index, value = substitute((store.index, rewrite(store.value, lambda term: tile if term is load else term)), in_grid)
    others = [Load(store.out, index), *(term for term in walk(value) if isinstance(term, Load) and term is not tile)]
    distance = stride(source.address, column)
    if distance is None or any(lanes.step(other.address, column) is None for other in others):
        return None
    start = Pointer((batch,), substitute(source, {row: 0, column: 0}))
    return DriverCall(
        replace(store, variables=grid, index=index, value=value),
        origins=step.origins,
        region=step.region,
        kind="transpose",
        driver="transposed",
        headers=("transpose.h",),
        job={"batches": batch.extent, "rows": row.extent, "columns": column.extent, "step": distance, "source": start},
        scratch=_SCRATCH_FLOATS,
        flops=0,
    )


def _strided_load(store: Store, inner: Var) -> Load | None:
    """Return the one load that would be gathered lane by lane, if it is always made and its address needs no data."""
    terms = list(walk(store.value))
    if any(isinstance(term, Reduce | Branch | Lookup) for term in terms):
        return None
    strided = [term for term in terms if isinstance(term, Load) and lanes.step(term.address, inner) is None]
    return strided[0] if len(strided) == 1 and strided[0].dtype == torch.float32 else None


def as_tiled_transpose(step: Map) -> DriverCall | None:
    """Return a driver call that does the loop's work faster, if the loop transposes a large tensor."""
    store = step.store
    if example(store.out.count) < _MIN_ELEMENTS:
        return None
    in_memory_order = (store.variables[axis] for axis in store.out.order or range(store.out.rank))
    variables = [variable for variable in in_memory_order if variable.extent != 1]
    if (load := _strided_load(store, variables[-1])) is None:
        return None
    if not (rows := _contiguous(variables[:-1], load.address)):
        return None
    for start in range(max(map(variables.index, rows)) + 1, len(variables)):
        columns = variables[start:]
        batch = [variable for variable in variables if variable not in rows + columns]
        is_large = min(example(_extent(rows)), example(_extent(columns))) >= _MIN_SIDE
        if is_large and (call := _through_tiles(step, load, (batch, rows, columns))):
            return call
    return None


def transpose_by_tiles(program: Program) -> None:
    """Replace every loop that transposes a large tensor by a call of the transposing driver."""
    for position, step in enumerate(program.steps):
        if isinstance(step, Map) and (call := as_tiled_transpose(step)):
            program.steps[position] = call
