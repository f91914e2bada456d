"""A loop that reads a tensor across the way it lies goes through tiles, which transpose.h turns by vectors."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from opcarve.native import headers
from opcarve.native.ir import lanes
from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Index, Var, example, loops, positions, product, stride, unflatten
from opcarve.native.ir.program import DriverCall, Map, Pointer, Program, Store
from opcarve.native.ir.terms import rewrite, substitute, walk
from opcarve.native.ir.values import Branch, Lookup, Reduce

_C = headers.constants("transpose.h")
SHORTEST_SIDE = 8
FEWEST_ELEMENTS = 2048


def _contiguous(variables: Sequence[Var], address: Index) -> list[Var]:
    """Those that together count along the address by ones, the fastest last."""
    run: list[Var] = []
    while found := [each for each in variables if stride(address, each) == product(v.extent for v in run)]:
        run.insert(0, found[0])
    return run


def _through_tiles(step: Map, load: Load, groups: Sequence[Sequence[Var]]) -> DriverCall | None:
    """With the loop's variables joined in `groups` as batch, row and column, if all else is then read along a row."""
    store, grid = step.store, loops(product(each.extent for each in group) for group in groups)
    batch, row, column = grid
    places: dict[Var, Index] = {}
    for joined, group in zip(positions(grid), groups, strict=True):
        places |= zip(group, unflatten(joined, [each.extent for each in group]), strict=True)
    tile, source = Load(Buffer((), torch.float32, "tile"), grid[1:]), substitute(load, places)
    index, value = substitute((store.index, rewrite(store.value, lambda term: tile if term is load else term)), places)
    others = [Load(store.out, index), *(term for term in walk(value) if isinstance(term, Load) and term is not tile)]
    distance = stride(source.address, column)
    if distance is None or any(lanes.step(each.address, column) is None for each in others):
        return None
    first = Pointer((batch,), substitute(source, {row: 0, column: 0}))
    return DriverCall(
        replace(store, variables=grid, index=index, value=value),
        origins=step.origins,
        region=step.region,
        kind="transpose",
        driver="transposed",
        headers=("transpose.h",),
        job={"batches": batch.extent, "rows": row.extent, "columns": column.extent, "step": distance, "source": first},
        scratch=_C["OC_TRANSPOSED_FLOATS"],
        flops=0,
    )


def _crossing_load(store: Store, inner: Var) -> Load | None:
    """The one load that would be read lane by lane, if it is always made and its place needs no data."""
    terms = list(walk(store.value))
    if any(isinstance(term, Reduce | Branch | Lookup) for term in terms):
        return None
    crossing = [term for term in terms if isinstance(term, Load) and lanes.step(term.address, inner) is None]
    return crossing[0] if len(crossing) == 1 and crossing[0].dtype == torch.float32 else None


def transposing(step: Map) -> DriverCall | None:
    """What does the loop's work faster, if it transposes."""
    store = step.store
    ordered = (store.variables[axis] for axis in store.out.order or range(store.out.rank))
    variables = [each for each in ordered if each.extent != 1]
    if example(store.out.count) < FEWEST_ELEMENTS or (load := _crossing_load(store, variables[-1])) is None:
        return None
    if not (rows := _contiguous(variables[:-1], load.address)):
        return None
    for start in range(max(map(variables.index, rows)) + 1, len(variables)):
        columns = variables[start:]
        batch = [each for each in variables if each not in rows + columns]
        is_large = all(example(product(each.extent for each in side)) >= SHORTEST_SIDE for side in (rows, columns))
        if is_large and (template := _through_tiles(step, load, (batch, rows, columns))):
            return template
    return None


def transpose_by_tiles(program: Program) -> None:
    program.steps = [(isinstance(step, Map) and transposing(step)) or step for step in program.steps]
