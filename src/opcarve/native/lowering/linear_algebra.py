"""Inverses, solutions, determinants and the factorisations behind them. All of it is computed in float64."""

from collections.abc import Sequence

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, origin, result_of, update
from opcarve.native.ir.index import Index, example, minimum
from opcarve.native.ir.steps import Elimination, Method
from opcarve.native.ir.values import Checked, Value, apply, branch, constant, count, equal, ordered, reduce, where
from opcarve.native.lowering.arithmetic import sign
from opcarve.native.lowering.indexing import checked
from opcarve.native.lowering.registry import Result, aten, lowers, lowers_foreign

DOUBLE = torch.float64
REAL = torch.float32, DOUBLE


def _transposed(a: Buffer, if_so: bool = True) -> Buffer:
    return views.move_axis(a, -1, -2) if if_so else a


def _on_diagonal(row: Index, column: Index) -> Value:
    return ordered(row, column) & ordered(column, row)


def _identity(batch: Sequence[Index], rows: Index, columns: Index) -> Buffer:
    return compute((*batch, rows, columns), lambda *at: _on_diagonal(at[-2], at[-1]).to(DOUBLE))


def _lower(a: Buffer, shape: Sequence[Index], *, unit: bool = False) -> Buffer:
    """The lower triangle of the corner of `a` that has `shape`."""

    def element(*at: Index) -> Value:
        kept = where(ordered(at[-1], at[-2]), a[at], 0)
        return where(_on_diagonal(at[-2], at[-1]), 1, kept) if unit else kept

    return compute(shape, element)


def _upper(a: Buffer, shape: Sequence[Index]) -> Buffer:
    return compute(shape, lambda *at: where(ordered(at[-2], at[-1]), a[at], 0))


def _beside(a: Buffer, width: Index, b: Buffer) -> Buffer:
    """The first `width` columns of `a`, broadcast to the batch of `b`, and then `b`."""

    def element(*at: Index) -> Value:
        right = b[(*at[:-1], at[-1] - width)].to(DOUBLE)
        return branch(ordered(width, at[-1]), right, views.broadcast(a, at).to(DOUBLE))

    return compute((*b.shape[:-1], width + b.shape[-1]), element)


def _columns_from(a: Buffer, start: Index, shape: Sequence[Index]) -> Buffer:
    return compute(shape, lambda *at: a[(*at[:-1], at[-1] + start)])


def _factored(a: Buffer, method: Method) -> tuple[Buffer, Buffer]:
    """The packed factors, and the number that goes with each of their columns."""
    *batch, rows, columns = a.shape
    order, roundoff = minimum(rows, columns), torch.finfo(a.dtype).eps / 2
    room = views.pad(views.convert(a, DOUBLE), (0,) * a.rank, (*batch, rows + 1, columns))
    result = result_of(Elimination(room, method, order, roundoff=roundoff))
    return _columns_from(result, 0, a.shape), compute((*batch, order), lambda *at: result[(*at[:-1], rows, at[-1])])


def _first_failure(factor: Buffer, *, positive: bool = False) -> Buffer:
    """LAPACK's `info`: which diagonal entry, counted from 1, is zero or is not positive; or 0 if none is."""
    order = minimum(*factor.shape[-2:])

    def first(*item: Index) -> Value:
        def place(k: Index) -> Value:
            entry = factor[(*item, k, k)]
            return where(~(entry > 0) if positive else equal(entry, 0), count(k + 1), order + 1)

        found = reduce("minimum", (order,), place)
        return where(found > order, 0, found)

    return compute(factor.shape[:-2], first)


@lowers(aten._linalg_check_errors.default)
def check_errors(info: Buffer, function: str, _is_matrix: bool = False) -> None:
    problem = "is not positive definite" if "cholesky" in function else "is singular"
    holds = reduce("minimum", info.shape, lambda *item: equal(info[item], 0))
    compute((), lambda: Checked(holds, holds, f"the matrix {problem}", origin()), pinned=True)


def _solve_triangle(a: Buffer, b: Buffer, *, upper: bool, unit: bool = False) -> Buffer:
    """`b` has the whole batch. An upper triangle is a lower one with both axes reversed."""
    order = a.shape[-1]

    def turned(position: Index) -> Index:
        return order - 1 - position if upper else position

    def rows_turned(x: Buffer) -> Buffer:
        return compute(x.shape, lambda *at: x[(*at[:-2], turned(at[-2]), at[-1])])

    square = compute(a.shape, lambda *at: a[(*at[:-2], turned(at[-2]), turned(at[-1]))])
    system = _beside(_lower(square, a.shape, unit=unit), order, rows_turned(b))
    return rows_turned(_columns_from(result_of(Elimination(system, "substitute", order)), order, b.shape))


def _row_order(pivots: Buffer, rows: Index, *, back: bool = False) -> Buffer:
    """For each row of the factors, the matrix's row that the swaps brought there; or with `back`, the reverse."""
    *batch, swaps = pivots.shape
    places = compute((*batch, rows), lambda *at: count(at[-1]), pinned=True)

    def swap(*at: Index) -> tuple[Sequence[Index], Value]:
        *item, turn, row = at
        k = turn if back else swaps - 1 - turn
        here, other = places[(*item, row)], count(checked(pivots[(*item, k)].to(torch.int64) - 1, rows))
        return (*item, row), where(equal(here, count(k)), other, where(equal(here, other), count(k), here))

    update(places, (*batch, swaps, rows), swap)
    return places


def _solve_factored(factors: Buffer, pivots: Buffer, b: Buffer, *, transposed: bool = False) -> Buffer:
    rows = factors.shape[-1]
    order = _row_order(pivots, rows, back=transposed)

    def permuted(x: Buffer) -> Buffer:
        return compute(x.shape, lambda *at: x[(*at[:-2], checked(views.broadcast(order, at[:-1]), rows), at[-1])])

    factors = _transposed(factors, transposed)
    halfway = _solve_triangle(factors, b if transposed else permuted(b), upper=False, unit=not transposed)
    solution = _solve_triangle(factors, halfway, upper=True, unit=transposed)
    return permuted(solution) if transposed else solution


@lowers(aten.linalg_lu_factor_ex.default, dtypes=REAL)
def lu_factor(a: Buffer, pivot: bool = True, checks: bool = False) -> list[Buffer]:
    if not pivot:
        raise Unsupported("as in eager on the CPU, it cannot go without pivoting")
    factors, pivots = _factored(a, "lu")
    info = _first_failure(factors)
    if checks:
        check_errors(info, "lu")
    return [factors, pivots, info]


@lowers(aten.lu_unpack.default, dtypes=REAL)
def lu_unpack(factors: Buffer, pivots: Buffer, data: bool = True, permutation: bool = True) -> list[Buffer]:
    *batch, rows, columns = factors.shape
    order, places, nothing = minimum(rows, columns), _row_order(pivots, rows), views.filled((0,), 0, DOUBLE)
    matrix = compute((*batch, rows, rows), lambda *at: equal(places[(*at[:-2], at[-1])], count(at[-2])))
    triangles = [_lower(factors, (*batch, rows, order), unit=True), _upper(factors, (*batch, order, columns))]
    return [matrix if permutation else nothing, *(triangles if data else [nothing, nothing])]


@lowers(aten.linalg_lu.default, dtypes=REAL)
def lu(a: Buffer, pivot: bool) -> list[Buffer]:
    factors, pivots, _ = lu_factor(a, pivot)
    return lu_unpack(factors, pivots)


@lowers(aten.linalg_lu_solve.default, dtypes=REAL)
def lu_solve(factors: Buffer, pivots: Buffer, b: Buffer, left: bool, adjoint: bool, *, out: Result) -> Buffer:
    """X A = B is the transpose of a system with the unknown on the right."""
    given = _transposed(views.expand(b, out.shape), not left)
    return _transposed(_solve_factored(factors, pivots, given, transposed=adjoint == left), not left)


@lowers(aten._linalg_solve_ex.default, dtypes=REAL)
def solve(a: Buffer, b: Buffer, left: bool, checks: bool, *, out: Result) -> list[Buffer | None]:
    factors, pivots, info = lu_factor(a, checks=checks)
    vectors = b.rank == 1 or list(map(example, b.shape)) == list(map(example, a.shape[:-1]))
    given, shape = (views.reshape(b, (*b.shape, 1)), (*out.shape, 1)) if vectors else (b, out.shape)
    solution = lu_solve(factors, pivots, given, left, False, out=Result(shape, DOUBLE))
    return [views.reshape(solution, out.shape), None, None, info]


@lowers(aten.linalg_inv_ex.default, dtypes=REAL)
def inverse(a: Buffer, checks: bool) -> list[Buffer]:
    factors, pivots, info = lu_factor(a, checks=checks)
    return [_solve_factored(factors, pivots, _identity(a.shape[:-2], *a.shape[-2:])), info]


def _signed_pivots(a: Buffer) -> Buffer:
    """Numbers whose product is the determinant."""
    factors, pivots = _factored(a, "lu")

    def element(*at: Index) -> Value:
        entry = factors[(*at, at[-1])]
        return where(equal(pivots[at], constant(at[-1] + 1, DOUBLE)), entry, -entry)

    return compute(pivots.shape, element)


@lowers(aten._linalg_det.default, dtypes=REAL)
def determinant(a: Buffer) -> list[Buffer | None]:
    terms = _signed_pivots(a)
    return [compute(a.shape[:-2], lambda *item: reduce("mul", a.shape[-1:], lambda k: terms[(*item, k)])), None, None]


@lowers(aten._linalg_slogdet.default, dtypes=REAL)
def log_determinant(a: Buffer) -> list[Buffer | None]:
    terms, batch, order = _signed_pivots(a), a.shape[:-2], a.shape[-1:]
    signs = compute(batch, lambda *item: reduce("mul", order, lambda k: sign(terms[(*item, k)])))
    size = compute(batch, lambda *item: reduce("add", order, lambda k: apply("log", apply("abs", terms[(*item, k)]))))
    return [signs, size, None, None]


@lowers(aten.linalg_solve_triangular.default, dtypes=REAL)
def solve_triangular(a: Buffer, b: Buffer, upper: bool, left: bool, unit: bool, *, out: Result) -> Buffer:
    given = _transposed(views.expand(b, out.shape), not left)
    return _transposed(_solve_triangle(_transposed(a, not left), given, upper=upper == left, unit=unit), not left)


@lowers(aten.triangular_solve.default, dtypes=REAL)
def triangular_solve(b: Buffer, a: Buffer, upper: bool, transpose: bool, unit: bool, *, out: Result) -> list[Buffer]:
    solution = solve_triangular(_transposed(a, transpose), b, upper != transpose, True, unit, out=out)
    return [solution, views.expand(a, (*out.shape[:-2], *a.shape[-2:]))]


@lowers(aten.linalg_cholesky_ex.default, dtypes=REAL)
def cholesky_with_info(a: Buffer, upper: bool, checks: bool) -> list[Buffer]:
    given = views.convert(_transposed(a, upper), DOUBLE)
    factor = result_of(Elimination(given, "cholesky", a.shape[-1], roundoff=torch.finfo(a.dtype).eps / 2))
    info = _first_failure(factor, positive=True)
    if checks:
        check_errors(info, "cholesky")
    return [_transposed(_lower(factor, a.shape), upper), info]


@lowers_foreign("aten::cholesky", dtypes=REAL)
def cholesky(a: Buffer, upper: bool) -> Buffer:
    return cholesky_with_info(a, upper, True)[0]


@lowers(aten.cholesky_solve.default, dtypes=REAL)
def cholesky_solve(b: Buffer, factor: Buffer, upper: bool, *, out: Result) -> Buffer:
    halfway = _solve_triangle(_transposed(factor, upper), views.expand(b, out.shape), upper=False)
    return _solve_triangle(_transposed(factor, not upper), halfway, upper=True)


@lowers(aten.cholesky_inverse.default, dtypes=REAL)
def cholesky_inverse(factor: Buffer, upper: bool, *, out: Result) -> Buffer:
    check_errors(_first_failure(factor), "inverse")
    return cholesky_solve(_identity(factor.shape[:-2], *factor.shape[-2:]), factor, upper, out=out)


@lowers(aten.geqrf.default, dtypes=REAL)
def reflections(a: Buffer) -> list[Buffer]:
    return list(_factored(a, "qr"))


@lowers(aten.ormqr.default, dtypes=REAL)
def reflected(vectors: Buffer, sizes: Buffer, b: Buffer, left: bool = True, transpose: bool = False) -> Buffer:
    given, order = _transposed(b, not left), sizes.shape[-1]
    *batch, rows, columns = given.shape
    top, last = _beside(vectors, order, given), views.pad(sizes, (0,) * sizes.rank, (*batch, order + columns))
    system = compute(
        (*batch, rows + 1, order + columns),
        lambda *at: branch(ordered(rows, at[-2]), last[(*at[:-2], at[-1])].to(DOUBLE), top[at]),
    )
    result = result_of(Elimination(system, "reflect_back" if transpose == left else "reflect", order))
    return _transposed(_columns_from(result, order, given.shape), not left)


@lowers(aten.linalg_householder_product.default, dtypes=REAL)
def householder_product(vectors: Buffer, sizes: Buffer, *, out: Result) -> Buffer:
    return reflected(vectors, sizes, _identity(out.shape[:-2], *out.shape[-2:]))


@lowers(aten.linalg_qr.default, dtypes=REAL)
def qr(a: Buffer, mode: str, *, out: Result) -> list[Buffer]:
    *batch, rows, columns = a.shape
    vectors, sizes = _factored(a, "qr")
    triangle = _upper(vectors, (*batch, rows if mode == "complete" else minimum(rows, columns), columns))
    return [views.filled((0,), 0, DOUBLE) if mode == "r" else householder_product(vectors, sizes, out=out), triangle]
