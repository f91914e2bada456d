"""Models whose inputs and outputs are awkward to hand from one runtime to another."""

import torch
from torch import nn


class Awkward(nn.Module):
    """Nested, keyword, constant, strided and overwritten inputs, a table, and a dict of results."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 16)
        self.linear = nn.Linear(16, 8)

    def forward(self, batch, total, *, scale, ids):
        total.add_(1)
        hidden = self.linear(batch["x"] + batch["more"][0] + self.table(ids)) * scale
        return {"hidden": hidden.relu(), "rest": (hidden.sum(-1) + total, ids + 1)}


def awkward():
    torch.manual_seed(0)
    batch = {"x": torch.randn(4, 16), "more": [torch.randn(16, 4).T]}
    return Awkward().eval(), (batch, torch.zeros(4)), {"scale": 3, "ids": torch.tensor([1, 5, 999, 0])}


@torch.library.custom_op("bench_cases::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class Custom(nn.Module):
    def forward(self, x):
        return twice(x)


def custom():
    return Custom(), (torch.randn(3),)
