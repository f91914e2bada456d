"""Sum long columns a band of rows at a time, as the mean of each channel of an image needs.

Summed whole, each vector of columns would walk all of the tensor, and use part of one cache line in every row.
"""

from dataclasses import replace

import torch

from opcarve.native.ir.buffers import Load
from opcarve.native.ir.building import building, compute
from opcarve.native.ir.index import Index, Var, ceil_divide, example, product, stride, unflatten
from opcarve.native.ir.program import Map, Program
from opcarve.native.ir.terms import rewrite, substitute, walk
from opcarve.native.ir.values import Branch, Reduce, Value, branch, ordered, reduce

BAND = 16
FEWEST_ROWS = 512
FEWEST_COLUMNS = 8


def _rows(total: Reduce) -> Index:
    return product(each.extent for each in total.variables)


def _column(total: Reduce, variables: tuple[Var, ...]) -> Var | None:
    """The loop's own variable along which the terms of a long sum lie side by side."""
    is_long = total.combine == "add" and total.dtype == torch.float32 and example(_rows(total)) >= FEWEST_ROWS
    if not is_long or not total.free.issubset(variables):
        return None
    moving = {each for each in (*total.variables, *total.free) if each.extent != 1}
    terms = example(product(each.extent for each in moving))
    for load in walk(total.body):
        # The bands' sums are stored, so there must be no more terms than a tensor has elements.
        if isinstance(load, Load) and load.free >= moving and terms <= example(load.buffer.count):
            wide = (each for each in variables if example(each.extent) >= FEWEST_COLUMNS)
            return next((each for each in wide if stride(load.address, each) == 1), None)
    return None


def _by_bands(total: Reduce, outer: list[Var], column: Var) -> Value:
    rows, extents = _rows(total), [each.extent for each in total.variables]
    bands = ceil_divide(rows, BAND)

    def of_band(*index: Index) -> Value:
        *own, band, at = index

        def term(row: Index) -> Value:
            places = zip(
                (*outer, column, *total.variables), (*own, at, *unflatten(band * BAND + row, extents)), strict=True
            )
            return branch(ordered(band * BAND + row, rows - 1), substitute(total.body, dict(places)), 0)

        return reduce("add", (BAND,), term)

    sums = compute((*(each.extent for each in outer), bands, column.extent), of_band, pinned=True)
    return reduce("add", (bands,), lambda band: sums[(*outer, band, column)])


def _split(step: Map) -> None:
    store = step.store
    # What a branch guards may be out of range, so it stays where it is.
    guarded = set(walk(*(term for term in walk(store.value) if isinstance(term, Branch))))

    def rule(term: object) -> object:
        if not isinstance(term, Reduce) or term in guarded or (column := _column(term, store.variables)) is None:
            return term
        return _by_bands(term, [each for each in store.variables if each in term.free and each is not column], column)

    step.store = replace(store, value=rewrite(store.value, rule))


def sum_by_bands(program: Program) -> None:
    steps, program.steps = program.steps, []
    with building(program) as builder:
        for step in steps:
            if isinstance(step, Map) and any(isinstance(term, Reduce) for term in walk(step.store.value)):
                builder.inherit_from(step)
                _split(step)
            program.steps.append(step)
