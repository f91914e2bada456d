"""A DS-CNN keyword spotter, from one second of sound at 8 kHz to a score for each word."""

import torch
from torch import nn

RATE, WINDOW, HOP, BANDS, COEFFICIENTS = 8000, 256, 160, 20, 10


def _block(inputs, outputs, size, **options):
    return [nn.Conv2d(inputs, outputs, size, bias=False, **options), nn.BatchNorm2d(outputs), nn.ReLU()]


def ds_cnn(words=12, width=64):
    """The small network of "Hello Edge" (Zhang and others, 2017), on 49 frames of 10 coefficients."""
    layers = _block(1, width, (10, 4), stride=2, padding=(5, 1))
    for _ in range(4):
        layers += _block(width, width, 3, padding=1, groups=width) + _block(width, width, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, words))


class Cepstrum(nn.Module):
    def __init__(self):
        super().__init__()
        mels = 2595 * torch.log10(1 + torch.linspace(0, RATE / 2, WINDOW // 2 + 1) / 700)
        centres = torch.linspace(0, float(mels[-1]), BANDS + 2)
        self.register_buffer("bands", (1 - (mels[:, None] - centres[1:-1]).abs() / centres[1]).relu())
        turns = (torch.arange(BANDS)[:, None] + 0.5) * torch.arange(COEFFICIENTS) / BANDS
        self.register_buffer("cosines", torch.cos(torch.pi * turns) / BANDS)
        self.register_buffer("window", torch.hann_window(WINDOW))

    def forward(self, sound):
        spectrum = torch.fft.rfft(sound.unfold(1, WINDOW, HOP) * self.window)
        power = spectrum.real.square() + spectrum.imag.square()
        return ((power @ self.bands + 1e-2).log() @ self.cosines)[:, None]


class Spotter(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.features, self.network = Cepstrum(), ds_cnn(words)

    def forward(self, sound):
        return self.network(self.features(sound))
