"""Lowerings of inverses, solvers, determinants and the factorisations behind them. All are computed in float64."""

from collections.abc import Callable, Sequence

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, add_check, compute, result_of, update
from opcarve.native.ir.data_sizes import checked
from opcarve.native.ir.dtypes import DOUBLE, FULL_FLOATS
from opcarve.native.ir.index import Index, example, minimum
from opcarve.native.ir.steps import Elimination, Method
from opcarve.native.ir.values import (
    Combine,
    Value,
    apply,
    branch,
    constant,
    count,
    equal,
    ordered,
    reduce,
    same,
    where,
)
from opcarve.native.lowering.arithmetic import sign
from opcarve.native.lowering.registry import Result, aten, lowers, lowers_foreign


def _transposed_if(condition: bool, a: Buffer) -> Buffer:
    return views.move_axis(a, -1, -2) if condition else a


def _identity(shape: Sequence[Index]) -> Buffer:
    return compute(shape, lambda *index: same(index[-2], index[-1]).to(DOUBLE))


def _empty() -> Buffer:
    """Return what eager gives for a result that was not asked for."""
    return views.filled((0,), 0, DOUBLE)


def _lower_triangle(a: Buffer, shape: Sequence[Index], *, unit: bool = False) -> Buffer:
    """Return the lower triangle of the corner of `a` that has `shape`. With `unit`, its diagonal is all ones."""

    def element(*index: Index) -> Value:
        row, column = index[-2:]
        kept = where(ordered(column, row), a[index], 0)
        return where(same(row, column), 1, kept) if unit else kept

    return compute(shape, element)


def _upper_triangle(a: Buffer, shape: Sequence[Index]) -> Buffer:
    return compute(shape, lambda *index: where(ordered(index[-2], index[-1]), a[index], 0))


def _augmented(a: Buffer, width: Index, b: Buffer) -> Buffer:
    """Return the first `width` columns of `a`, broadcast to the batch of `b`, with `b` to their right."""

    def element(*index: Index) -> Value:
        *row, column = index
        from_b = b[(*row, column - width)].to(DOUBLE)
        return branch(ordered(width, column), from_b, views.broadcast(a, index).to(DOUBLE))

    return compute((*b.shape[:-1], width + b.shape[-1]), element)


def _columns_from(a: Buffer, start: Index, shape: Sequence[Index]) -> Buffer:
    return compute(shape, lambda *index: a[(*index[:-1], index[-1] + start)])


def _roundoff(a: Buffer) -> float:
    return torch.finfo(a.dtype).eps / 2


def _factorised(a: Buffer, method: Method) -> tuple[Buffer, Buffer]:
    """Return the packed factors of LU or QR, and the pivot or the tau that goes with each of their columns."""
    *batch, rows, columns = a.shape
    order = minimum(rows, columns)
    with_extra_row = views.pad(views.convert(a, DOUBLE), (0,) * a.rank, (*batch, rows + 1, columns))
    result = result_of(Elimination(with_extra_row, method, order, roundoff=_roundoff(a)))
    factors = _columns_from(result, 0, a.shape)
    return factors, compute((*batch, order), lambda *index: result[(*index[:-1], rows, index[-1])])


def _lapack_info(factor: Buffer, *, must_be_positive: bool = False) -> Buffer:
    """Return the first diagonal entry, counted from 1, that is zero or is not positive; or 0 if there is none."""
    order = minimum(*factor.shape[-2:])

    def info(*item: Index) -> Value:
        def number_if_bad(k: Index) -> Value:
            entry = factor[(*item, k, k)]
            return where(~(entry > 0) if must_be_positive else equal(entry, 0), count(k + 1), order + 1)

        first_bad = reduce("minimum", (order,), number_if_bad)
        return where(first_bad > order, 0, first_bad)

    return compute(factor.shape[:-2], info)


@lowers(aten._linalg_check_errors.default)
def check_errors(info: Buffer, function: str, _is_matrix: bool = False) -> None:
    problem = "is not positive definite" if "cholesky" in function else "is singular"
    add_check(reduce("minimum", info.shape, lambda *item: equal(info[item], 0)), f"the matrix {problem}")


def _solve_triangle(a: Buffer, b: Buffer, *, upper: bool, unit: bool = False) -> Buffer:
    """Solve A X = B, where `b` has the whole batch. An upper triangle is a lower one with both axes reversed."""
    order = a.shape[-1]

    def flipped(position: Index) -> Index:
        return order - 1 - position if upper else position

    def with_rows_flipped(x: Buffer) -> Buffer:
        return compute(x.shape, lambda *index: x[(*index[:-2], flipped(index[-2]), index[-1])])

    square = compute(a.shape, lambda *index: a[(*index[:-2], flipped(index[-2]), flipped(index[-1]))])
    system = _augmented(_lower_triangle(square, a.shape, unit=unit), order, with_rows_flipped(b))
    solved = result_of(Elimination(system, "substitute", order))
    return with_rows_flipped(_columns_from(solved, order, b.shape))


def _permutation(pivots: Buffer, rows: Index, *, inverse: bool = False) -> Buffer:
    """Return, for each row of the factors, the matrix's row that the pivots' swaps brought there; or the inverse."""
    *batch, swaps = pivots.shape
    sources = compute((*batch, rows), lambda *index: count(index[-1]), pinned=True)

    def apply_swap(*index: Index) -> tuple[Sequence[Index], Value]:
        *item, iteration, row = index
        swap = iteration if inverse else swaps - 1 - iteration
        first = count(swap)
        second = count(checked(pivots[(*item, swap)].to(torch.int64) - 1, rows))
        source = sources[(*item, row)]
        return (*item, row), where(equal(source, first), second, where(equal(source, second), first, source))

    update(sources, (*batch, swaps, rows), apply_swap)
    return sources


def _solve_with_lu(factors: Buffer, pivots: Buffer, b: Buffer, *, transposed: bool = False) -> Buffer:
    """Solve A X = B, or the same with A transposed, given the LU factors of A."""
    rows = factors.shape[-1]
    permutation = _permutation(pivots, rows, inverse=transposed)

    def permuted(x: Buffer) -> Buffer:
        def element(*index: Index) -> Value:
            *item, row, column = index
            return x[(*item, checked(views.broadcast(permutation, (*item, row)), rows), column)]

        return compute(x.shape, element)

    factors = _transposed_if(transposed, factors)
    halfway = _solve_triangle(factors, b if transposed else permuted(b), upper=False, unit=not transposed)
    solution = _solve_triangle(factors, halfway, upper=True, unit=transposed)
    return permuted(solution) if transposed else solution


@lowers(aten.linalg_lu_factor_ex.default, dtypes=FULL_FLOATS)
def lu_factor(a: Buffer, pivot: bool = True, checks: bool = False) -> list[Buffer]:
    if not pivot:
        raise Unsupported("as in eager on the CPU, it cannot go without pivoting")
    factors, pivots = _factorised(a, "lu")
    info = _lapack_info(factors)
    if checks:
        check_errors(info, "lu")
    return [factors, pivots, info]


@lowers(aten.lu_unpack.default, dtypes=FULL_FLOATS)
def lu_unpack(factors: Buffer, pivots: Buffer, unpack_data: bool = True, unpack_pivots: bool = True) -> list[Buffer]:
    *batch, rows, columns = factors.shape
    order = minimum(rows, columns)
    sources = _permutation(pivots, rows)
    p = compute((*batch, rows, rows), lambda *index: equal(sources[(*index[:-2], index[-1])], count(index[-2])))
    lower = _lower_triangle(factors, (*batch, rows, order), unit=True) if unpack_data else _empty()
    upper = _upper_triangle(factors, (*batch, order, columns)) if unpack_data else _empty()
    return [p if unpack_pivots else _empty(), lower, upper]


@lowers(aten.linalg_lu.default, dtypes=FULL_FLOATS)
def lu(a: Buffer, pivot: bool) -> list[Buffer]:
    factors, pivots, _ = lu_factor(a, pivot)
    return lu_unpack(factors, pivots)


@lowers(aten.linalg_lu_solve.default, dtypes=FULL_FLOATS)
def lu_solve(factors: Buffer, pivots: Buffer, b: Buffer, left: bool, adjoint: bool, *, out: Result) -> Buffer:
    """Without `left`, the system is X A = B, which is solved as its transpose."""
    right_side = _transposed_if(not left, views.expand(b, out.shape))
    return _transposed_if(not left, _solve_with_lu(factors, pivots, right_side, transposed=adjoint == left))


@lowers(aten._linalg_solve_ex.default, dtypes=FULL_FLOATS)
def solve(a: Buffer, b: Buffer, left: bool, checks: bool, *, out: Result) -> list[Buffer | None]:
    factors, pivots, info = lu_factor(a, checks=checks)
    shape = out.shape
    b_holds_vectors = b.rank == 1 or list(map(example, b.shape)) == list(map(example, a.shape[:-1]))
    if b_holds_vectors:
        b = views.reshape(b, (*b.shape, 1))
        shape = (*shape, 1)
    solution = lu_solve(factors, pivots, b, left, adjoint=False, out=Result(shape, DOUBLE))
    return [views.reshape(solution, out.shape), None, None, info]


@lowers(aten.linalg_inv_ex.default, dtypes=FULL_FLOATS)
def inverse(a: Buffer, checks: bool) -> list[Buffer]:
    factors, pivots, info = lu_factor(a, checks=checks)
    return [_solve_with_lu(factors, pivots, _identity(a.shape)), info]


def _determinant_factors(a: Buffer) -> Buffer:
    """Return numbers whose product is the determinant: U's diagonal, negated wherever rows were swapped."""
    factors, pivots = _factorised(a, "lu")

    def element(*index: Index) -> Value:
        k = index[-1]
        entry = factors[(*index, k)]
        return where(equal(pivots[index], constant(k + 1, DOUBLE)), entry, -entry)

    return compute(pivots.shape, element)


def _reduce_rows(x: Buffer, combine: Combine, term: Callable[[Value], Value]) -> Buffer:
    """Combine `term(element)` along the last axis, and drop that axis."""
    return compute(x.shape[:-1], lambda *item: reduce(combine, x.shape[-1:], lambda k: term(x[(*item, k)])))


@lowers(aten._linalg_det.default, dtypes=FULL_FLOATS)
def determinant(a: Buffer) -> list[Buffer | None]:
    return [_reduce_rows(_determinant_factors(a), "mul", lambda factor: factor), None, None]


@lowers(aten._linalg_slogdet.default, dtypes=FULL_FLOATS)
def log_determinant(a: Buffer) -> list[Buffer | None]:
    factors = _determinant_factors(a)
    signs = _reduce_rows(factors, "mul", sign)
    logarithms = _reduce_rows(factors, "add", lambda factor: apply("log", apply("abs", factor)))
    return [signs, logarithms, None, None]


@lowers(aten.linalg_solve_triangular.default, dtypes=FULL_FLOATS)
def solve_triangular(a: Buffer, b: Buffer, upper: bool, left: bool, unit: bool, *, out: Result) -> Buffer:
    right_side = _transposed_if(not left, views.expand(b, out.shape))
    solution = _solve_triangle(_transposed_if(not left, a), right_side, upper=upper == left, unit=unit)
    return _transposed_if(not left, solution)


@lowers(aten.triangular_solve.default, dtypes=FULL_FLOATS)
def triangular_solve(b: Buffer, a: Buffer, upper: bool, transpose: bool, unit: bool, *, out: Result) -> list[Buffer]:
    solution = solve_triangular(_transposed_if(transpose, a), b, upper != transpose, left=True, unit=unit, out=out)
    return [solution, views.expand(a, (*out.shape[:-2], *a.shape[-2:]))]


@lowers(aten.linalg_cholesky_ex.default, dtypes=FULL_FLOATS)
def cholesky_with_info(a: Buffer, upper: bool, checks: bool) -> list[Buffer]:
    matrix = views.convert(_transposed_if(upper, a), DOUBLE)
    factor = result_of(Elimination(matrix, "cholesky", a.shape[-1], roundoff=_roundoff(a)))
    info = _lapack_info(factor, must_be_positive=True)
    if checks:
        check_errors(info, "cholesky")
    return [_transposed_if(upper, _lower_triangle(factor, a.shape)), info]


@lowers_foreign("aten::cholesky", dtypes=FULL_FLOATS)
def cholesky(a: Buffer, upper: bool) -> Buffer:
    return cholesky_with_info(a, upper, checks=True)[0]


@lowers(aten.cholesky_solve.default, dtypes=FULL_FLOATS)
def cholesky_solve(b: Buffer, factor: Buffer, upper: bool, *, out: Result) -> Buffer:
    halfway = _solve_triangle(_transposed_if(upper, factor), views.expand(b, out.shape), upper=False)
    return _solve_triangle(_transposed_if(not upper, factor), halfway, upper=True)


@lowers(aten.cholesky_inverse.default, dtypes=FULL_FLOATS)
def cholesky_inverse(factor: Buffer, upper: bool, *, out: Result) -> Buffer:
    check_errors(_lapack_info(factor), "inverse")
    return cholesky_solve(_identity(factor.shape), factor, upper, out=out)


@lowers(aten.geqrf.default, dtypes=FULL_FLOATS)
def geqrf(a: Buffer) -> list[Buffer]:
    """Give R packed with the Householder vectors of Q, and their taus."""
    return list(_factorised(a, "qr"))


@lowers(aten.ormqr.default, dtypes=FULL_FLOATS)
def ormqr(vectors: Buffer, taus: Buffer, b: Buffer, left: bool = True, transpose: bool = False) -> Buffer:
    """Multiply `b` by the Q that some Householder vectors and their taus stand for."""
    operand = _transposed_if(not left, b)
    order = taus.shape[-1]
    *batch, rows, columns = operand.shape
    top = _augmented(vectors, order, operand)
    last_row = views.pad(taus, (0,) * taus.rank, (*batch, order + columns))

    def element(*index: Index) -> Value:
        *item, row, column = index
        return branch(ordered(rows, row), last_row[(*item, column)].to(DOUBLE), top[index])

    system = compute((*batch, rows + 1, order + columns), element)
    result = result_of(Elimination(system, "reflect_back" if transpose == left else "reflect", order))
    return _transposed_if(not left, _columns_from(result, order, operand.shape))


@lowers(aten.linalg_householder_product.default, dtypes=FULL_FLOATS)
def householder_product(vectors: Buffer, taus: Buffer, *, out: Result) -> Buffer:
    return ormqr(vectors, taus, _identity(out.shape))


@lowers(aten.linalg_qr.default, dtypes=FULL_FLOATS)
def qr(a: Buffer, mode: str, *, out: Result) -> list[Buffer]:
    *batch, rows, columns = a.shape
    vectors, taus = _factorised(a, "qr")
    r = _upper_triangle(vectors, (*batch, rows if mode == "complete" else minimum(rows, columns), columns))
    q = _empty() if mode == "r" else householder_product(vectors, taus, out=out)
    return [q, r]
