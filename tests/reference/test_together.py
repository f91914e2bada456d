import threading

import pytest
import torch
from torch import nn

from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.reference.together import call_together


class Counting(nn.Module):
    """A model that keeps state in an attribute, and counts how often its weights are read."""

    def __init__(self, reads):
        super().__init__()
        self.layers, self.calls = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), 0
        for layer in self.layers:
            stored = layer.weight.detach().bfloat16()
            mapped = MappedTensor.of(lambda stored=stored: reads.append(1) or stored, stored.shape, torch.float32)
            layer.weight = nn.Parameter(mapped)

    def forward(self, x):
        self.calls += 1
        for layer in self.layers:
            x = layer(x).tanh() + self.calls
        return x


def repeated(x, times):
    def call(model):
        y = x
        for _ in range(times):
            y = model(y)
        return y

    return call


def test_calls_read_each_weight_once_and_keep_their_own_state():
    reads = []
    torch.manual_seed(0)
    model = Counting(reads)
    functions = [repeated(torch.randn(rows, 1, 8), times) for rows, times in ((1, 4), (5, 2), (2, 0), (3, 4))]
    results = call_together(model, functions)
    assert len(reads) == 4 * 3 and model.calls == 0
    for function, result in zip(functions, results, strict=True):
        model.calls = 0
        torch.testing.assert_close(result, function(model))


@pytest.mark.parametrize("in_product", [False, True])
def test_a_failure_is_raised_and_leaves_no_thread(monkeypatch, in_product):
    def fail(*_):
        raise ValueError("no good")

    if in_product:
        monkeypatch.setattr("opcarve.reference.together.multiply", fail)
    before = set(threading.enumerate())
    good = repeated(torch.randn(1, 8), 2)
    with pytest.raises(ValueError, match="no good"):
        call_together(Counting([]), [good, good if in_product else lambda model: fail(good(model))])
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()
