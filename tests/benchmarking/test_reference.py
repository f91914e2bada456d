import numpy as np
import torch

from opcarve.benchmarking.reference import compare_outputs, outputs_and_work
from opcarve.capture.pipeline import capture


def flops_of(model, *examples):
    _, work = outputs_and_work(capture(model, examples))
    return work.flops


def test_a_wrong_or_missing_output_is_reported():
    expected = [torch.ones(2), 7, torch.zeros(2)]
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    assert compare_outputs([ones, np.array(7), zeros], expected).problem is None
    assert compare_outputs([ones, zeros], expected).problem is None
    wrong = compare_outputs([ones, zeros + 0.5], expected)
    assert wrong.max_error == 0.5 and wrong.problem.startswith("output 1")
    assert compare_outputs([ones], expected).max_error == np.inf


def test_attention_counts_as_its_two_matmuls():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    heads, tokens, head_size = 2, 8, 4
    matmul_flops = 2 * heads * tokens * tokens * head_size
    assert flops_of(Attention(), torch.randn(1, heads, tokens, head_size)) == 2 * matmul_flops


def test_an_lstm_counts_its_two_matmuls_at_every_time_step():
    steps, features, hidden, gates = 5, 8, 16, 4
    model = torch.nn.LSTM(features, hidden).eval()
    assert flops_of(model, torch.randn(steps, 1, features)) == steps * 2 * (features + hidden) * gates * hidden
