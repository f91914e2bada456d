"""One model with five operators that ONNX export and ExecuTorch refuse, each in its own submodule."""

from collections import OrderedDict

import torch
from torch import nn


class Whiten(nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)


class Peak(nn.Module):
    def forward(self, x):
        return torch.cummax(x, 1)[0]


class Robust(nn.Module):
    def forward(self, x):
        return x - torch.kthvalue(x, 2, 1, keepdim=True)[0]


class Prior(nn.Module):
    def forward(self, x):
        return torch.digamma(x.abs() + 1)


class Probit(nn.Module):
    def forward(self, x):
        return torch.erfinv(x.tanh() * 0.5)


def model():
    torch.manual_seed(0)
    parts = OrderedDict(
        stem=nn.Linear(4, 4), whiten=Whiten(), peak=Peak(), robust=Robust(), prior=Prior(), probit=Probit()
    )
    return nn.Sequential(parts).eval(), (torch.randn(4, 4),)
