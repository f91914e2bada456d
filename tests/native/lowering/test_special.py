"""Special functions over their whole ranges."""

import math

import torch
from torch import special

from native.harness import assert_equal, built

UNARY = [
    *(special.digamma, special.erfcx, special.erfinv, special.ndtri, special.log_ndtr, special.spherical_bessel_j0),
    *(special.i0, special.i0e, special.i1, special.i1e, special.modified_bessel_k0, special.scaled_modified_bessel_k1),
    *(lambda x: special.polygamma(2, x), lambda x: special.zeta(x, 0.3), lambda x: special.zeta(3, x), torch.frexp),
]


def test_special_functions_near_and_far():
    sizes = torch.cat([torch.logspace(-30, 9, 157), torch.linspace(0.013, 40, 300), 1 - torch.logspace(-7, -1, 20)])
    x = torch.cat([sizes, -sizes[sizes < 30], torch.tensor([0, -1, 1, math.inf, math.nan])]).double()

    def forward(x, a):
        degrees = torch.tensor([-1, 0, 1, 2, 7, 90])[:, None]
        polynomials = special.chebyshev_polynomial_t, special.shifted_chebyshev_polynomial_u
        middle = a + x.clamp(-4, 4) * a.sqrt()  # Further out, eager cuts its series short where `a` is large.
        return (
            [function(x) for function in UNARY],
            [function(x.clamp(-2, 2).nan_to_num(), degrees) for function in polynomials],
            [function(a, near) for function in (special.gammainc, special.gammaincc) for near in (x, middle)],
        )

    a = torch.tensor([0.01, 0.5, 3, 45, 2e3, 3e7], dtype=torch.float64)[:, None]
    network = built(forward, torch.full_like(x, 0.4), torch.ones_like(a))
    assert_equal(network(x, a), forward(x, a), rtol=1e-6, atol=1e-12)
