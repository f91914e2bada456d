import numpy as np
import torch

from opcarve.benchmarking.reference import difference, reference
from opcarve.capture.pipeline import capture


def test_a_wrong_or_missing_output_is_reported():
    expected = [torch.ones(2), 7, torch.zeros(2)]
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    assert difference([ones, np.array(7), zeros], expected).problem is None
    assert difference([ones, zeros], expected).problem is None
    wrong = difference([ones, zeros + 0.5], expected)
    assert (wrong.max_error, wrong.problem[:8]) == (0.5, "output 1")
    assert difference([ones], expected).max_error == np.inf


def test_attention_counts_as_its_two_products():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    assert reference(capture(Attention(), (torch.randn(1, 2, 8, 4),)))[1].flops == 2 * 2 * (2 * 8 * 8 * 4)


def test_an_lstm_counts_its_two_products_at_each_time():
    model = torch.nn.LSTM(8, 16).eval()
    assert reference(capture(model, (torch.randn(5, 1, 8),)))[1].flops == 5 * 2 * (8 + 16) * 4 * 16
