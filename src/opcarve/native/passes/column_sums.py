"""Sums long columns a band of rows at a time, as the mean of each channel of an image needs.

Summed whole, each vector of columns would walk all of the tensor, and use part of one cache line in every row.
"""

from dataclasses import replace

import torch

from opcarve.native.ir.buffers import Load
from opcarve.native.ir.building import building, compute
from opcarve.native.ir.index import Index, Var, ceil_divide, example, product
from opcarve.native.ir.offsets import stride, unflatten
from opcarve.native.ir.program import Map, Program
from opcarve.native.ir.terms import rewrite, substitute, walk
from opcarve.native.ir.values import Branch, Reduce, Value, branch, ordered, reduce

_BAND_ROWS = 16
_MIN_ROWS = 512
_MIN_COLUMNS = 8


def _row_count(total: Reduce) -> Index:
    return product(variable.extent for variable in total.variables)


def _column_variable(total: Reduce, variables: tuple[Var, ...]) -> Var | None:
    """Return the one of a loop's `variables` along which the terms of a long sum lie side by side, if any."""
    is_long = total.combine == "add" and total.dtype == torch.float32 and example(_row_count(total)) >= _MIN_ROWS
    if not is_long or not total.free.issubset(variables):
        return None
    moving = {variable for variable in (*total.variables, *total.free) if variable.extent != 1}
    terms = example(product(variable.extent for variable in moving))
    for load in walk(total.body):
        # The bands' sums are stored, so there must be no more terms than a tensor has elements.
        if isinstance(load, Load) and load.free >= moving and terms <= example(load.buffer.count):
            wide = (variable for variable in variables if example(variable.extent) >= _MIN_COLUMNS)
            return next((variable for variable in wide if stride(load.address, variable) == 1), None)
    return None


def _by_bands(total: Reduce, outer: list[Var], column: Var) -> Value:
    """Add a step that sums each band, and return the sum over those sums."""
    rows = _row_count(total)
    extents = [variable.extent for variable in total.variables]
    bands = ceil_divide(rows, _BAND_ROWS)

    def band_sum(*index: Index) -> Value:
        *outer_index, band, column_index = index

        def term(row_in_band: Index) -> Value:
            row = band * _BAND_ROWS + row_in_band
            variables = *outer, column, *total.variables
            values = *outer_index, column_index, *unflatten(row, extents)
            return branch(ordered(row, rows - 1), substitute(total.body, dict(zip(variables, values, strict=True))), 0)

        return reduce("add", (_BAND_ROWS,), term)

    sums = compute((*(variable.extent for variable in outer), bands, column.extent), band_sum, pinned=True)
    return reduce("add", (bands,), lambda band: sums[(*outer, band, column)])


def _split_sums(step: Map) -> None:
    store = step.store
    # What a branch guards may be out of range, so it stays where it is.
    guarded = set(walk(*(term for term in walk(store.value) if isinstance(term, Branch))))

    def rule(term: object) -> object:
        if not isinstance(term, Reduce) or term in guarded:
            return term
        if (column := _column_variable(term, store.variables)) is None:
            return term
        outer = [variable for variable in store.variables if variable in term.free and variable is not column]
        return _by_bands(term, outer, column)

    step.store = replace(store, value=rewrite(store.value, rule))


def sum_by_bands(program: Program) -> None:
    """Split every long sum down columns into the sums of its bands, and a sum of those."""
    steps, program.steps = program.steps, []
    with building(program) as builder:
        for step in steps:
            if isinstance(step, Map) and any(isinstance(term, Reduce) for term in walk(step.store.value)):
                builder.inherit_from(step)
                _split_sums(step)
            program.steps.append(step)
