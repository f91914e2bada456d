"""Random operators: their distributions against torch's own, and the generator that the caller seeds."""

import copy
import json
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_equal, built
from opcarve.native.verify.random_numbers import BuildRandomNumbers

COUNT = 20_000


def every_distribution(x, weights):
    rows = weights.expand(x.shape[0], -1)
    torch.rand(3)  # Nothing reads this draw, and the later ones must still line up.
    return {
        "rand": torch.rand(x.shape),
        "rand in 16 bits": torch.rand_like(x, dtype=torch.bfloat16).float(),
        "two draws": torch.randn_like(x) - torch.randn(x.shape),
        "neighbours": torch.randn_like(x).diff(),
        "complex": torch.randn(x.shape, dtype=torch.complex64).abs(),
        "normal": torch.normal(x, x + 1),
        "normal in place": x.clone().normal_(2, 3),
        "uniform": torch.empty_like(x).uniform_(-2, 5),
        "exponential": torch.empty_like(x).exponential_(3),
        "cauchy": torch.empty_like(x).cauchy_(1, 2),
        "geometric": torch.empty_like(x).geometric_(0.3),
        "log-normal": torch.empty_like(x).log_normal_(0.5, 0.4),
        "randint": torch.randint(-3, 4, x.shape) + torch.randint_like(x, 2) + x.clone().random_(3),
        "randperm": torch.randperm(x.shape[0]).diff(),
        "bernoulli": torch.bernoulli(x * 0.6) + 2 * x.clone().bernoulli_(0.8),
        "dropout": functional.dropout(x, 0.3, training=True),
        "the default chance": functional.dropout(x, training=True) + 4 * x.clone().bernoulli_(),
        "dropout of channels": functional.dropout1d(x[:, None], 0.6, training=True),
        "one choice": torch.multinomial(rows, 1),
        "second choice": torch.multinomial(rows, 2)[:, 1],
        "choices with replacement": torch.multinomial(weights, x.shape[0], replacement=True),
        "gumbel": functional.gumbel_softmax(rows, tau=0.7)[:, 3],
    }


def largest_gap(a, b):
    """Return the Kolmogorov-Smirnov statistic: the largest gap between two samples' cumulative distributions."""
    a, b = (np.sort(np.asarray(sample, np.float64).ravel()) for sample in (a, b))
    points = np.concatenate([a, b])
    return np.abs(np.searchsorted(a, points, "right") / len(a) - np.searchsorted(b, points, "right") / len(b)).max()


def test_each_distribution_is_torchs_own():
    torch.manual_seed(0)
    x, weights = torch.rand(COUNT), torch.tensor([0.5, 0, 3, 1, 0.2])
    network = built(Fn(every_distribution), x[:50], weights, dynamic={"inputs_0:0": (4, COUNT)})
    ours, theirs = network(x, weights), every_distribution(x, weights)
    # Two samples of one distribution are this far apart less than once in 100,000 times.
    assert {name: gap for name in theirs if (gap := largest_gap(ours[name], theirs[name])) > 0.025} == {}
    assert (
        1 not in ours["one choice"] and 1 not in ours["choices with replacement"] and ours["rand in 16 bits"].max() < 1
    )
    with pytest.raises(opcarve.InputError, match=r"(?=.*probabilities).*test_random.py:\d+"):
        network(x, -weights)


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 64)

    def forward(self, x):
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return self.head(x + torch.randn_like(x))


def test_the_seed_decides_the_numbers_whatever_the_threads_and_the_entry(tmp_path):
    model, x = Sampler().eval(), torch.randn(900, 64)
    noise = Fn(lambda x: torch.rand_like(x))
    opcarve.build({"sample": (model, (x,)), "noise": (noise, (x,))}, out=tmp_path)
    network, other = opcarve.load(tmp_path, threads=3), opcarve.load(tmp_path, threads=1)
    unseeded = network.sample(x)
    assert np.array_equal(other.sample(x), unseeded) and not np.array_equal(network.sample(x), unseeded)

    network.seed(2**64 - 1)
    numbers, first = BuildRandomNumbers(2**64 - 1), []
    for name, module in (("sample", model), ("noise", noise), ("noise", noise)):
        first.append(network.entries[name](x))
        with torch.no_grad(), numbers.run():
            assert_equal(first[-1], module(x))
    assert not np.array_equal(first[0], unseeded)
    twin = copy.copy(network)
    assert np.array_equal(twin.noise(x), network.noise(x))
    twin.reset()
    assert np.array_equal(twin.sample(x), first[0])
    for bad in (-1, 2**64, 0.5, None):
        with pytest.raises(opcarve.InputError, match="whole number"):
            network.seed(bad)


def test_javascript_seeds_a_float16_build_alike(tmp_path):
    model, x = Fn(lambda layer, x: layer(x) + torch.rand_like(x), nn.Linear(32, 32)), torch.zeros(32)
    assert opcarve.build(model, (x,), out=tmp_path, target="wasm32", precision="float16").verification.ok
    script = """import { load } from "./model.js";
    const model = await load();
    model.seed(2n ** 63n + 5n);
    console.log(`[${Object.values(model.run({ inputs_0: new Float32Array(32) }))[0].data}]`);"""
    printed = subprocess.check_output(["node", "--input-type=module", "-e", script], cwd=tmp_path)
    with torch.no_grad(), BuildRandomNumbers(2**63 + 5).run():
        assert_equal(np.float32(json.loads(printed)), model(x))


def reseeding(x):
    torch.manual_seed(3)
    return x + torch.randn_like(x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (reseeding, "seeds torch's generator as it runs"),
        (lambda x: torch.cond(x.sum() > 0, lambda x: x + torch.rand(4), torch.sin, (x,)), "draw them before it"),
    ],
)
def test_numbers_that_a_build_would_draw_differently_are_refused(forward, message):
    with pytest.raises(opcarve.OpcarveError, match=message):
        built(forward, torch.ones(4))


def test_beside_pytorch_its_own_seed_decides():
    model, x = Fn(lambda x: (x.tanh() + torch.randn_like(x)).sin()), torch.ones(5)
    compiled = opcarve.compile(model, (x,))
    assert [call.handler for call in compiled.plan.calls] == ["native", "aten", "native", "native"]
    torch.manual_seed(1)
    expected = model(x)
    torch.manual_seed(1)
    assert_equal(compiled(x), expected)
