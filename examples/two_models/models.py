"""Two small models for main.c: one turns tokens into a vector, and the other scores that vector."""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)

    def forward(self, tokens):
        return self.layer(self.embed(tokens)).mean(1)


def encoder():
    torch.manual_seed(0)
    return Encoder().eval(), (torch.randint(100, (1, 8)),)


def scorer():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 3), nn.Softmax(-1)).eval(), (torch.randn(1, 32),)
