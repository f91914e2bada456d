"""The tuned templates, at sizes around every tile, panel and vector edge, on each CPU level that this machine runs."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F

from opcarve.native.toolchain.cpus import runnable_cpus

CPUS = runnable_cpus()[1:] or ("native",)
R = torch.randn


def products():
    choose = random.Random(0).choice
    rows = (1, 2, 3, 4, 5, 6, 7, 13, 49, 97, 200)
    columns = (2, 15, 16, 17, 33, 48, 63, 64, 65, 130, 200)
    cases = [
        (nn.Linear(k := choose((1, 7, 64, 257, 600)), n), R(m, k))
        for m, n in zip(rows * 2, columns + columns[::-1], strict=True)
    ]
    return [
        *cases,
        (torch.matmul, R(2, 1, 7, 20), R(3, 20, 18)),
        (lambda a, b: a.mT @ b.mT, R(9, 5), R(33, 9)),
        (lambda a, b: (a @ b).T.relu() + 1, R(19, 8), R(8, 21)),
        (torch.matmul, R(300), R(300, 70)),
        (torch.matmul, R(70, 300), R(300)),
    ]


def convolutions():
    return [
        (nn.Conv2d(3, 32, 7, 2, 3), R(1, 3, 23, 20)),
        (nn.Conv2d(17, 65, 1, 2), R(2, 17, 7, 9)),
        (nn.Conv2d(40, 16, 3, padding=1), R(2, 40, 9, 5)),
        (nn.Conv2d(32, 70, 3, padding=1), R(1, 32, 14, 14)),
        (nn.Conv2d(64, 48, 3), R(2, 64, 23, 30)),
        (nn.Conv2d(6, 10, (2, 3), (1, 2), (2, 0), (3, 2), groups=2), R(1, 6, 8, 11)),
        (nn.Conv1d(5, 18, 4, 3, 2), R(3, 5, 30)),
        (nn.Conv3d(3, 5, 3, (1, 2, 1), 1), R(1, 3, 4, 6, 5)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), R(1, 4, 5, 6)),
        (nn.ConvTranspose1d(4, 3, 2, 3, 4, dilation=2), R(2, 4, 9)),
        *((nn.Conv2d(c, c, k, s, k // 2, groups=c), R(2, c, 9, w)) for c, k, s, w in DEPTHWISE),
        *((nn.Conv2d(c, c, k, s, k // 2, groups=c // each), R(2, c, 5, 9)) for c, each, k, s in NARROW_GROUPS),
        (nn.Conv1d(12, 12, 3, dilation=2, groups=3), R(1, 12, 11)),
        (nn.Conv2d(5, 10, 3, dilation=2, groups=5), R(1, 5, 9, 9)),
        (nn.Conv1d(20, 20, 4, padding=3, groups=20), R(1, 20, 11)),
        (nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 8, 3, 2, groups=8), nn.ReLU6()), R(1, 8, 8, 8)),
        (nn.Sequential(nn.ZeroPad2d((-1, 1, 0, 1)), nn.Conv2d(8, 8, 3, 1, 1, groups=8)), R(1, 8, 8, 8)),
        (F.conv2d, R(1, 4, 6, 6), R(7, 4, 3, 3)),
    ]


DEPTHWISE = [(16, 3, 1, 4), (33, 3, 2, 9), (7, 5, 1, 3), (24, 7, 1, 13), (1100, 3, 1, 6), (48, 3, 1, 100), (9, 5, 2, 8)]
NARROW_GROUPS = [(22, 2, 3, 1), (44, 4, 3, 1), (24, 8, 3, 2), (8, 4, 1, 1)]


def attentions():
    def attend(**options):
        return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)

    def operands(rows, keys, depth, columns=None):
        return R(2, 2, rows, depth), R(2, 2, keys, depth), R(2, 2, keys, columns or depth)

    return [
        *((attend(), *operands(*sizes)) for sizes in [(1, 1, 1), (1, 70, 64), (25, 17, 20, 7), (100, 300, 32, 80)]),
        *((attend(is_causal=True), *operands(*sizes)) for sizes in [(50, 50, 16), (30, 7, 8), (5, 40, 8)]),
        (attend(), *operands(7, 33, 8), torch.rand(2, 1, 7, 33) > 0.8),
        (attend(), *operands(1, 300, 21, 35), torch.rand(2, 1, 1, 300) > torch.tensor([0.5, 1]).view(2, 1, 1, 1)),
        (attend(scale=-0.3), *operands(7, 33, 8), R(7, 1)),
        (attend(enable_gqa=True), R(1, 6, 9, 16), R(1, 2, 11, 16), R(1, 2, 11, 16)),
        (attend(), R(5, 8), R(6, 8), R(6, 8)),
    ]


def rows():
    widths = (1, 3, 15, 16, 17, 33, 1025, 5000)
    return [
        *((lambda x: (x.softmax(-1), x.log_softmax(-1), x.softmax(0)), R(3, n) * 5) for n in widths),
        *((nn.LayerNorm(n), R(5, n) + 3) for n in widths),
        (nn.LayerNorm((3, 7)), R(400, 3, 7)),
        (lambda x: x.softmax(-1), torch.tensor([[-math.inf] * 2, [math.inf, 0], [math.nan, 0], [-math.inf, 0]])),
    ]
