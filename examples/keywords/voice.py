"""Words from a small formant synthesiser, so that the example needs no download. Use recordings for a real product."""

import torch
from spotter import RATE

WORDS = {
    "yeah": [(280, 2250), (550, 1800), (700, 1600)],
    "no": [(250, 1300), (520, 950), (380, 800)],
    "hi": [(730, 1100), (650, 1400), (320, 2150)],
    "wow": [(300, 650), (740, 1150), (380, 820)],
}
"""Where each word's first two formants start, pass and end, in Hz."""


def say(word, generator):
    """One second, with a voice, a pace, a start and a noise of its own."""
    pitch, tract, length, start, loudness = torch.rand(5, generator=generator).tolist()
    count = int(RATE * (0.35 + 0.3 * length))
    path = torch.tensor(WORDS[word], dtype=torch.float32).T[None] * (0.9 + 0.2 * tract)
    formants = torch.nn.functional.interpolate(path, count, mode="linear", align_corners=True)[0]
    harmonics = torch.arange(1, 17)[:, None] * (110 + 110 * pitch)
    strengths = (1 / (1 + ((harmonics[:, None] - formants) / 100).square())).sum(1)
    voiced = (strengths * torch.sin(2 * torch.pi * harmonics * torch.arange(count) / RATE)).sum(0)
    sound = torch.randn(RATE, generator=generator) * 0.01
    first = int(start * (RATE - count))
    sound[first : first + count] += voiced * torch.hann_window(count).sqrt() * (0.05 + 0.2 * loudness)
    return sound
