"""One model with five operators that the compiler refuses, as ONNX export does, each in its own submodule."""

from collections import OrderedDict

import torch
from torch import nn


class Whiten(nn.Module):
    def forward(self, x):
        return torch.pinverse(x)


class Flow(nn.Module):
    def forward(self, x):
        return torch.linalg.matrix_exp(x.tanh())


class Spectrum(nn.Module):
    def forward(self, x):
        return x - torch.linalg.eigvalsh(x)


class Ripple(nn.Module):
    def forward(self, x):
        return torch.special.bessel_y0(x.abs() + 1)


class Caustic(nn.Module):
    def forward(self, x):
        return torch.special.airy_ai(x.tanh() * 0.5)


def model():
    torch.manual_seed(0)
    parts = OrderedDict(
        stem=nn.Linear(4, 4), whiten=Whiten(), flow=Flow(), spectrum=Spectrum(), ripple=Ripple(), caustic=Caustic()
    )
    return nn.Sequential(parts).eval(), (torch.randn(4, 4),)
