"""Capture takes what `torch.export` alone refuses: branches on constants, value checks, and sizes as arguments."""

import pytest
import torch
import transformers
from torch import distributions, nn
from torch.nn import functional

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_equal, built
from opcarve.capture.pipeline import capture


class Columns(nn.Module):
    """This reads constants in every way that Python can: an attribute, a buffer, a parameter and a computed one."""

    def __init__(self):
        super().__init__()
        self.is_continuous = torch.tensor([True, False, True])
        self.register_buffer("repeats", torch.tensor([2, 1]))
        self.gate = nn.Parameter(torch.tensor(-0.5))

    def forward(self, x):
        y = torch.stack([x[:, n] if keep else x[:, n].floor() for n, keep in enumerate(self.is_continuous)], 1)
        for _ in range(self.repeats.sum()):
            y = y * 2 if self.gate.sigmoid() > 0.5 else y - 1
        flags = x.new_zeros(3)
        flags[1:] += 1
        if flags[2] and not flags[0] and 1 in self.repeats and not torch.equal(self.repeats, self.repeats.flip(0)):
            y = y * self.repeats.tolist()[0]
        return y + 5 if torch.ones_like(x).sum() > 9 else y


def test_branches_on_constants_and_on_sizes():
    model = Columns()
    network = built(model, torch.randn(2, 3), dynamic=["x:0=2..4"])
    for rows in (2, 3, 4):
        x = torch.randn(rows, 3) * 3
        assert_equal(network(x), model(x).detach())
    assert "test_tracing_mode.py:" in capture(model, (x,)).notes.obstacles[0]


class Warming(nn.Module):
    def __init__(self, as_buffer):
        super().__init__()
        self.is_warm = nn.Buffer(torch.tensor(False)) if as_buffer else torch.tensor(False)

    def forward(self, x):
        y = x * 2 if self.is_warm else x
        if "is_warm" in self._buffers:
            self.is_warm.fill_(True)
        else:
            self.is_warm = torch.tensor(True)
        return y


@pytest.mark.parametrize("as_buffer", [True, False])
def test_a_branch_on_state_is_not_taken_for_one_on_a_constant(as_buffer):
    with pytest.raises(opcarve.InputError, match=r"depends on a tensor's values \(at \S*test_tracing_mode.py:\d+\)"):
        capture(Warming(as_buffer), (torch.ones(2),))


def test_a_branch_on_what_another_entry_writes_is_refused(tmp_path):
    reader, writer = Fn(lambda x: x * 2 if reader.flag else x), Fn(lambda x: x + writer.flag.fill_(1))
    reader.flag = writer.flag = nn.Buffer(torch.zeros(()))
    with pytest.raises(opcarve.InputError, match="another of its entries"):
        opcarve.build({"read": (reader, (torch.ones(2),)), "write": (writer, (torch.ones(2),))}, out=tmp_path)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.log_std = nn.Linear(4, 3), nn.Parameter(torch.zeros(3))
        self.prior = distributions.Categorical(logits=torch.randn(3))

    def forward(self, x):
        if (x > 100).any():
            raise ValueError(f"an observation is out of range: {x}")
        mean = self.layer(x)
        self.latest = normal = distributions.Normal(mean, torch.ones_like(mean) * self.log_std.exp())
        choice = distributions.Categorical(logits=mean)
        squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
        joint = distributions.MultivariateNormal(mean, scale_tril=torch.diag(self.log_std.exp()))
        return (
            normal.mean,
            distributions.Independent(normal, 1).log_prob(x[:, :3]),
            choice.log_prob(mean.argmax(-1)) + choice.entropy(),
            distributions.kl_divergence(choice, self.prior),
            squashed.log_prob(x[:, :3].tanh() / 2),
            joint.log_prob(x[:, :3]),
            distributions.Beta(mean.exp(), 2.0).mean,
        )


def test_distributions_give_eagers_values_and_keep_their_checks(monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)  # torch.compile turns it off for good.
    model = Policy()
    network = built(model, torch.randn(2, 4), dynamic=["x:0=2..8"])
    x = torch.randn(5, 4)
    with torch.no_grad():
        assert_equal(network(x), model(x))
    with pytest.raises(opcarve.InputError, match=r"the check in Policy\.forward"):
        network(torch.full((2, 4), 200.0))
    with pytest.raises(opcarve.InputError, match=r"the check in Distribution\.__init__"):
        network(torch.full((2, 4), torch.nan))


def sized_by_the_input(x):
    length, window = x.shape[-1], torch.hann_window(12)
    spectra = torch.stft(x[0], 16, 4, 12, window, return_complex=True)
    return (
        torch.istft(spectra, 16, 4, 12, window, length=length),
        torch.istft(spectra, 16, 4, normalized=True, center=False, length=length + 30),
        torch.linspace(-1, 2.5, length),
        torch.linspace(0, length - 1, steps=length // 2, dtype=torch.int64, device=x.device),
        torch.linspace(x.min(), x.max(), length - 19),
        torch.logspace(0, 2, length, base=3.0),
        torch.fft.fftfreq(length, 0.5),
        torch.fft.rfftfreq(length),
        torch.hann_window(length - 19),
        torch.hamming_window(length, periodic=False),
        torch.blackman_window(length),
        torch.bartlett_window(length, False),
        torch.kaiser_window(length, True, 4.0),
        functional.max_pool1d(x, 3, 2, 1, ceil_mode=True),
        nn.MaxPool1d(2)(x),
        functional.max_pool1d(x, x.size(2)),
        functional.avg_pool2d(x, x.shape[1:]),
        functional.one_hot(x.argmax(-1), length),
        functional.affine_grid(x[:, :, :3], (1, 1, 3, length), align_corners=False),
        functional.affine_grid(x[:, :, :3], (1, 1, length, 2), align_corners=True),
        torch.kron(x[0, 0, :2], x[0]),
    )


def test_a_dynamic_size_as_an_argument_stays_dynamic():
    network = built(sized_by_the_input, torch.randn(1, 2, 40), dynamic=["inputs_0:2=20..120"])
    for length in (20, 21, 63, 120):
        x = torch.randn(1, 2, length)
        assert_equal(network(x), sized_by_the_input(x))


def test_a_layer_of_torchs_keeps_its_own_line():
    calls = capture(nn.MaxPool1d(2), (torch.ones(1, 8),), dynamic=["input:1=4..16"]).calls
    assert all(str(call.site).startswith("pooling.py:") for call in calls if call.op.startswith("aten::max_pool"))


def test_dynamic_rope_stretches_and_goes_back_as_in_eager():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 3.0}
    config = transformers.LlamaConfig(
        hidden_size=32, num_attention_heads=2, max_position_embeddings=8, rope_parameters=rope
    )
    layer = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    x, positions = torch.zeros(1), torch.arange(4)[None]
    network = built(layer, x, positions, dynamic=["position_ids:1=2..30"])
    assert layer.max_seq_len_cached == 8 and "forward" not in vars(layer)
    for length in (5, 8, 20, 12, 8, 30, 7, 9):
        positions = torch.arange(length)[None]
        assert_equal(network(x, positions), layer(x, positions))
