"""The measures that bound a quantised build."""

import numpy as np
import pytest
import torch

from opcarve.tasks.shared import measures


def test_agreement_sees_a_change_that_is_spread_over_many_labels():
    flat, half = np.full(100, 0.01), np.repeat([0.02, 0], 50)
    assert measures.label_agreement(half, flat) == pytest.approx(0.5)
    assert measures.label_agreement(np.array([-9.0]), np.array([-10.0])) == pytest.approx(0.9)


def test_the_divergence_is_torchs():
    actual, expected = torch.randn(2, 5, 40, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    wanted = torch.nn.functional.kl_div(actual, expected, log_target=True, reduction="batchmean")
    assert measures.kl_divergence(actual.numpy() + 3, expected.numpy()) == pytest.approx(float(wanted), rel=1e-5)


@pytest.mark.parametrize("measure", [measures.KL_DIVERGENCE, measures.COSINE, measures.LABEL_AGREEMENT])
def test_one_answer_that_is_nan_fails(measure):
    assert measure.evaluate([measure.bound], [1], measure.bound).ok
    assert not measure.evaluate([measure.bound, np.nan], [1, 1], measure.bound).ok
