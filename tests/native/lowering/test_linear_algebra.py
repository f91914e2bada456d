"""Inverses, solutions, determinants and factorisations."""

import pytest
import torch
from torch import linalg

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_equal, assert_matches_eager, built

R = torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def everything(a, b):
    """`a` holds square matrices, and `b` as many rows."""
    gram = a @ a.mT + torch.eye(a.shape[-1])
    factor, (packed, pivots) = linalg.cholesky(gram), linalg.lu_factor(a)
    return (
        (linalg.inv(a), linalg.solve(a, b), linalg.solve(a[0], b[0, :, 0]), linalg.solve(a, b.mT, left=False)),
        (linalg.det(a), linalg.slogdet(a), gram.logdet(), linalg.matrix_power(gram, -2)),
        (factor, torch.cholesky_solve(b, factor.mT, upper=True), torch.cholesky_inverse(factor)),
        (linalg.solve_triangular(gram, b, upper=True), linalg.lu_solve(packed, pivots, b, adjoint=True)),
        (linalg.lu(b), linalg.qr(b), linalg.qr(b.mT), linalg.qr(b, mode="complete")),
    )


def test_every_operator_at_any_batch_and_order():
    def given(batch, order):
        return linalg.qr(R(batch, order, order)).Q + R(batch, order, order) / (4 * order), R(batch, order, 2)

    def some(a, b):
        return linalg.solve(a, b), linalg.det(a), linalg.cholesky(a @ a.mT + torch.eye(a.shape[-1]))

    assert_matches_eager(everything, *given(2, 4))
    ranges = {"inputs_0:0": (1, 300), "inputs_1:0": (1, 300), **{f"inputs_{k}": (3, 40) for k in ("0:1", "0:2", "1:1")}}
    network = built(some, *(matrix.contiguous() for matrix in given(2, 6)), dynamic=ranges)
    for sizes in ((1, 3), (300, 4), (5, 40)):
        a, b = given(*sizes)
        assert_equal(network(a, b), some(a, b))


def test_a_covariance_stays_one_when_verification_varies_it(tmp_path):
    spread, sizes = R(5, 5), {"inputs_0:0": (2, 12), "inputs_0:1": (2, 12)}
    result = opcarve.build(Fn(linalg.cholesky), (spread @ spread.T + torch.eye(5),), dynamic=sizes, out=tmp_path)
    assert result.verification.samples > 4 and not result.verification.skipped


def test_a_matrix_that_eager_refuses_fails_with_its_line_and_the_context_stays_usable():
    def forward(a, b):
        inverse = linalg.inv(a)
        return inverse, linalg.cholesky(b), linalg.inv_ex(b - 1).info, linalg.det(b - 1)

    good = torch.tensor([[2.0, 1, 1], [1, 3, 1], [1, 1, 4]])
    network, line = built(forward, good, good), forward.__code__.co_firstlineno
    rank_two, rank_one = torch.arange(1.0, 10).view(3, 3), torch.outer(R(3), torch.tensor([1.0, 2, 4]))
    for singular in (torch.zeros(3, 3), torch.ones(3, 3), rank_two, rank_one):
        with pytest.raises(opcarve.InputError, match=rf"(?=.*singular).*test_linear_algebra.py:{line + 1}"):
            network(singular, good)
    for indefinite in (-good, torch.ones(3, 3), good * torch.nan):
        with pytest.raises(opcarve.InputError, match=rf"(?=.*not positive definite).*:{line + 2}"):
            network(good, indefinite)
    badly_scaled, singular_less_one = good * torch.tensor([1e-12, 1, 1e12]), 1 + torch.diag(torch.tensor([1.0, 0, 1]))
    assert_equal(network(badly_scaled, singular_less_one), forward(badly_scaled, singular_less_one))
