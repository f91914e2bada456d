"""The tolerance by which results are compared with eager PyTorch's."""

import math

import numpy as np
import pytest
import torch

from opcarve.common.compare import compare

nan, inf = math.nan, math.inf


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([nan, inf, -inf, 0.0], [nan, inf, -inf, -0.0], True),
        ([0.0], [nan], False),
        ([nan], [0.0], False),
        ([-inf], [inf], False),
        ([3e38], [inf], False),
        ([1.00005, 1e-5], [1.0, 0.0], True),
        ([1.001], [1.0], False),
        ([2e-30], [1e-30], False),
        ([1.1, 1, 1, 1, 1e9], [1.0, 1, 1, 1, 1e9], False),
        ([1.1, -3.4e38, -3.4e38, -3.4e38], [1.0, -3.4e38, -3.4e38, -3.4e38], False),
        ([[1.0]], [1.0], False),
    ],
)
def test_floats(actual, expected, agrees):
    assert (compare(np.float32(actual), torch.tensor(expected)).problem is None) == agrees


def test_integers_are_exact_whatever_the_tolerance():
    assert compare(np.int64([2**60 + 1]), torch.tensor([2**60]), rtol=1, atol=9).problem
    assert compare(np.int32([1]), torch.tensor([1])).problem == "dtype int32, but eager gives int64"
    assert compare(np.array([True, False]), torch.tensor([True, True])).max_error == 1
