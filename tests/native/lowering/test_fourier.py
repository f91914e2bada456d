"""Complex numbers and Fourier transforms."""

import subprocess

import numpy as np
import pytest
import torch
from torch import fft, nn
from torch.nn import functional

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_each_matches_eager, assert_equal, built
from native.shared_build import SharedBuild

R = torch.randn


def complex_values(*shape, dtype=torch.complex64):
    return R(shape, dtype=dtype)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_complex_arithmetic_and_views_neither_differ_nor_overflow():
    turns = complex_values(3, 4)

    def arithmetic(a, b, x):
        return (
            (a * b + 2j) / (b - x) * turns,
            a.conj().imag,
            (a.abs(), a.angle(), a.sgn(), a.exp(), a.log(), a.sqrt(), a**2, a**b, a.sin(), a.cos(), 1 / a),
            torch.polar(x.abs(), x).real,
            torch.view_as_complex(x.view(3, 2, 2)).view(torch.float32),
            torch.cat([a, x]).flip(0)[1::2].cumsum(1),
            torch.where(x > 0, a, 1 - 1j).mean(0),
            functional.pad(a, (1, 1), value=2.0),
            (a @ b.mH, a.var(1), a.norm(), a == b, a.bool(), a.to(torch.complex128) * x.double()),
        )

    def sizes_and_quotients(z):
        return z.abs(), z[:2] / z[:2].conj()

    inputs = complex_values(3, 4), complex_values(3, 4), R(3, 4)
    extremes = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, 0j, -2 + 0j, 1e-42j])
    run = SharedBuild({arithmetic: inputs, sizes_and_quotients: [extremes]})
    assert_equal(run(arithmetic, *inputs), arithmetic(*inputs))
    assert_equal(run(sizes_and_quotients, extremes), sizes_and_quotients(extremes), atol=0)


def test_every_way_of_transforming():
    """One product, a split in two and in three, and a prime length, which is a convolution."""

    def round_trip(x):
        spectrum = fft.rfft(x, norm="ortho")
        return spectrum, spectrum[..., 0].angle(), fft.irfft(spectrum * 1j, x.shape[-1])

    assert_each_matches_eager(
        [
            *((round_trip, R(2, length)) for length in (1, 15, 400, 8192, 131)),
            (lambda z: fft.ifft2(z, (5, 130), (0, 2), norm="forward"), complex_values(4, 2, 140)),
            (lambda x: fft.hfft2(fft.ihfft2(x)), R(3, 6, dtype=torch.float64)),
        ]
    )


def test_a_long_transform_takes_n_log_n_and_is_never_quantised(tmp_path):
    model, x = Fn(lambda x: fft.rfft(x)), R(2**16)
    result = opcarve.build(model, (x,), out=tmp_path, precision="int4")
    assert result.weight_bytes < 16 * len(x)
    assert_equal(opcarve.load(tmp_path)(x), model(x))


def test_a_transform_of_dynamic_length():
    """The short range is one product, and the long range a convolution."""

    def convolve(*signals):
        return [(fft.irfft(fft.rfft(x) * 1j, x.shape[1]), fft.fft(x)) for x in signals]

    network = built(convolve, R(2, 9), R(2, 11), dynamic={"inputs_0:1": (4, 20), "inputs_1:1": (4, 150)})
    for length in range(4, 151):
        short, long = R(2, min(length, 20)), R(2, length)
        assert_equal(network(short, long), convolve(short, long))


class Vocoder(nn.Module):
    """From a waveform to its log-mel frames, and from those back to a waveform by either kind of inverse."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(256))
        self.register_buffer("bands", torch.rand(10, 129))
        self.mix, self.head = nn.Conv1d(10, 16, 7, padding=3), nn.Linear(16, 258)

    def forward(self, x):
        mel = (self.bands @ torch.stft(x, 256, 60, window=self.window, return_complex=True).abs()).log()
        size, phase = self.head(self.mix(mel).tanh().mT).mT.chunk(2, 1)
        spectrum = size.exp() * (phase.cos() + 1j * phase.sin())
        frames = fft.irfft(spectrum, 256, dim=1) * self.window[:, None]
        overlapped = functional.fold(frames, (1, (frames.shape[2] - 1) * 60 + 256), (1, 256), stride=(1, 60))
        return torch.istft(spectrum, 256, 60, window=self.window), overlapped


@pytest.mark.sweep
def test_a_vocoder_at_any_length():
    model = Vocoder().eval()
    network = built(model, R(2, 700), dynamic={"x:1": (200, 1500)})
    for length in (200, 239, 240, 241, 1001, 1500):
        x = R(2, length)
        assert_equal(network(x), model(x))


class Oscillator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", complex_values(3, dtype=torch.complex128))

    def forward(self, z):
        self.state.mul_(0.5j).add_(z)
        return self.state.to(torch.complex64)


def test_complex_state_and_the_runner(tmp_path):
    model, z = Oscillator(), complex_values(3, dtype=torch.complex128)
    opcarve.build(model, (z,), out=tmp_path)
    np.save(tmp_path / "z.npy", z.numpy().astype(">c16"))
    subprocess.run([tmp_path / "model_run", "z.npy", "out.npy"], cwd=tmp_path, check=True)
    network, first = opcarve.load(tmp_path), model(z)
    assert_equal([np.load(tmp_path / "out.npy"), network(z), network(z)], [first, first, model(z)])
