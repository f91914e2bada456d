"""Cases for the tuned drivers, at sizes around every edge of a tile, a panel and a vector.

A case is a tuple of a model and its inputs.
"""

import math
import random

import torch
from torch import nn, randn
from torch.nn import functional as F

from opcarve.native.toolchain.cpus import runnable_cpus

CPUS = runnable_cpus()[1:] or ("native",)
"""The ISA levels above the baseline that this machine runs."""


def products():
    choose = random.Random(0).choice
    row_counts = (1, 2, 3, 4, 5, 6, 7, 13, 49, 97, 200)
    column_counts = (2, 15, 16, 17, 33, 48, 63, 64, 65, 130, 200)
    layers = []
    for row_count, column_count in zip(row_counts * 2, column_counts + column_counts[::-1], strict=True):
        depth = choose((1, 7, 64, 257, 600))
        layers.append((nn.Linear(depth, column_count), randn(row_count, depth)))
    return [
        *layers,
        (torch.matmul, randn(2, 1, 7, 20), randn(3, 20, 18)),
        (lambda a, b: a.mT @ b.mT, randn(9, 5), randn(33, 9)),
        (lambda a, b: (a @ b).T.relu() + 1, randn(19, 8), randn(8, 21)),
        (torch.matmul, randn(300), randn(300, 70)),
        (torch.matmul, randn(70, 300), randn(300)),
    ]


def _grouped(channels, *, members=1, taps, stride=1, height=9, width=9):
    layer = nn.Conv2d(channels, channels, taps, stride, padding=taps // 2, groups=channels // members)
    return layer, randn(2, channels, height, width)


def convolutions():
    return [
        (nn.Conv2d(3, 32, 7, 2, 3), randn(1, 3, 23, 20)),
        (nn.Conv2d(17, 65, 1, 2), randn(2, 17, 7, 9)),
        (nn.Conv2d(40, 16, 3, padding=1), randn(2, 40, 9, 5)),
        (nn.Conv2d(32, 70, 3, padding=1), randn(1, 32, 14, 14)),
        (nn.Conv2d(64, 48, 3), randn(2, 64, 23, 30)),
        (nn.Conv2d(6, 10, (2, 3), (1, 2), (2, 0), (3, 2), groups=2), randn(1, 6, 8, 11)),
        (nn.Conv1d(5, 18, 4, 3, 2), randn(3, 5, 30)),
        (nn.Conv3d(3, 5, 3, (1, 2, 1), 1), randn(1, 3, 4, 6, 5)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), randn(1, 4, 5, 6)),
        (nn.ConvTranspose1d(4, 3, 2, 3, 4, dilation=2), randn(2, 4, 9)),
        _grouped(16, taps=3, width=4),
        _grouped(33, taps=3, stride=2),
        _grouped(7, taps=5, width=3),
        _grouped(24, taps=7, width=13),
        _grouped(1100, taps=3, width=6),
        _grouped(48, taps=3, width=100),
        _grouped(9, taps=5, stride=2, width=8),
        _grouped(22, members=2, taps=3, height=5),
        _grouped(44, members=4, taps=3, height=5),
        _grouped(24, members=8, taps=3, stride=2, height=5),
        _grouped(8, members=4, taps=1, height=5),
        _grouped(112, members=16, taps=3, height=7),  # Two blocks of rows and a part of a tile, in narrow_groups.h.
        _grouped(36, members=12, taps=3, stride=2),
        (nn.Conv3d(10, 26, (2, 3, 2), padding=1, groups=2), randn(1, 10, 2, 3, 4)),
        (nn.Conv1d(12, 12, 3, dilation=2, groups=3), randn(1, 12, 11)),
        (nn.Conv2d(5, 10, 3, dilation=2, groups=5), randn(1, 5, 9, 9)),
        (nn.Conv1d(20, 20, 4, padding=3, groups=20), randn(1, 20, 11)),
        (nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 8, 3, 2, groups=8), nn.ReLU6()), randn(1, 8, 8, 8)),
        (nn.Sequential(nn.ZeroPad2d((-1, 1, 0, 1)), nn.Conv2d(8, 8, 3, 1, 1, groups=8)), randn(1, 8, 8, 8)),
        (F.conv2d, randn(1, 4, 6, 6), randn(7, 4, 3, 3)),
    ]


def attentions():
    def attend(**options):
        return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)

    def operands(rows, keys, depth, columns=None):
        return randn(2, 2, rows, depth), randn(2, 2, keys, depth), randn(2, 2, keys, columns or depth)

    half_and_all_hidden = torch.tensor([0.5, 1]).view(2, 1, 1, 1)
    return [
        *((attend(), *operands(*sizes)) for sizes in [(1, 1, 1), (1, 70, 64), (25, 17, 20, 7), (100, 300, 32, 80)]),
        *((attend(is_causal=True), *operands(*sizes)) for sizes in [(50, 50, 16), (30, 7, 8), (5, 40, 8)]),
        (attend(), *operands(7, 33, 8), torch.rand(2, 1, 7, 33) > 0.8),
        (attend(), *operands(1, 300, 21, 35), torch.rand(2, 1, 1, 300) > half_and_all_hidden),
        (attend(scale=-0.3), *operands(7, 33, 8), randn(7, 1)),
        (attend(enable_gqa=True), randn(1, 6, 9, 16), randn(1, 2, 11, 16), randn(1, 2, 11, 16)),
        (attend(), randn(5, 8), randn(6, 8), randn(6, 8)),
    ]


def rows():
    widths = (1, 3, 15, 16, 17, 33, 1025, 5000)
    return [
        *((lambda x: (x.softmax(-1), x.log_softmax(-1), x.softmax(0)), randn(3, width) * 5) for width in widths),
        *((nn.LayerNorm(width), randn(5, width) + 3) for width in widths),
        (nn.LayerNorm((3, 7)), randn(400, 3, 7)),
        (lambda x: x.softmax(-1), torch.tensor([[-math.inf] * 2, [math.inf, 0], [math.nan, 0], [-math.inf, 0]])),
    ]
