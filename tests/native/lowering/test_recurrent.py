"""LSTM, GRU and RNN as loops over time."""

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from cases.edge_cases import Fn
from native.harness import SideBySide, assert_each_matches_eager, assert_equal, built, in_sweeps, kinds

R = torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_every_kind_of_layer_matches_eager():
    weights = [parameter.detach() for parameter in nn.GRU(3, 5).parameters()]
    gru_on_given_weights = Fn(lambda x, first, weights: torch.gru(x, first, weights, True, 1, 0.0, False, False, False))
    assert_each_matches_eager(
        [
            (nn.LSTM(5, 19, 2, bidirectional=True, batch_first=True), R(3, 6, 5), (R(4, 3, 19), R(4, 3, 19))),
            (nn.LSTM(4, 18, 2, proj_size=7, bidirectional=True, bias=False), R(5, 27, 4)),
            (nn.GRU(4, 33, 2, dropout=0.5), R(7, 4), R(2, 33)),
            (nn.RNN(3, 1, bidirectional=True), R(1, 2, 3)),
            (nn.RNN(3, 8, nonlinearity="relu"), R(4, 7, 3)),
            (gru_on_given_weights, R(4, 2, 3), R(1, 2, 5), weights),
            (nn.LSTM(3, 5, proj_size=2, bidirectional=True).double(), R(4, 2, 3).double()),
            (nn.GRU(3, 4, bidirectional=True).double(), R(4, 2, 3).double()),
        ]
    )


def test_any_length_and_batch_on_any_number_of_threads(tmp_path):
    """The GRU is large enough for threads to share each time's product."""
    model = SideBySide([nn.LSTM(5, 6, batch_first=True, bidirectional=True), nn.GRU(5, 160)])
    joined = Fn(lambda both, x: both([[x], [x.transpose(0, 1)]]), model)
    opcarve.build(joined, (R(2, 7, 5),), dynamic={"inputs_0:0": (1, 30), "inputs_0:1": (1, 40)}, out=tmp_path)
    networks = [opcarve.load(tmp_path, threads=threads) for threads in (1, 2, 3)]
    for size in [*((1 + length % 3, length) for length in range(1, 41)), *((batch, 3) for batch in range(1, 31))]:
        x = R(*size, 5)
        first, *others = (network(x) for network in networks)
        with torch.no_grad():
            assert_equal(first, joined(x))
        np.testing.assert_equal(others, [first, first])


def test_the_steps_do_not_grow_with_the_length():
    steps = kinds(built(nn.LSTM(4, 16, 2, bidirectional=True), R(500, 1, 4)))
    assert steps.count("recurrent") == steps.count("matmul") == 2
    assert len(steps) < 12


@pytest.mark.parametrize("precision", [in_sweeps("float16"), "int8"])
def test_quantised_weights(precision, tmp_path):
    model, x = nn.GRU(64, 40, bidirectional=True).eval(), R(5, 3, 64)
    result = opcarve.build(model, (x,), precision=precision, out=tmp_path)
    assert result.weight_bytes < 0.75 * sum(parameter.nbytes for parameter in model.parameters())
    assert_equal(opcarve.load(tmp_path)(x), model(x), atol=0.03)


def test_packed_sequences_are_refused_with_what_to_write(tmp_path):
    def forward(layer, x, lengths):
        return layer(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[1]

    with pytest.raises(opcarve.InputError, match=r"packed sequences.*test_recurrent.py:\d+.*padded batch"):
        opcarve.build(Fn(forward, nn.GRU(4, 5)), (R(6, 3, 4), torch.tensor([4, 6, 2])), out=tmp_path)
