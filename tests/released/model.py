"""The model in `first_build`, which commit 6c9e55b wrote from this folder. Its machine code was then deleted,
and the paths in its manifest were made relative.

    opcarve build model.py:model -o first_build --cpu x86-64-v2 --dynamic ids:0=1..8

`first_answers.txt` is what program.py and program.c both printed with that library.
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(10, 8), nn.Linear(8, 4)
        self.register_buffer("total", torch.ones(4))

    def forward(self, ids, offset):
        self.total += offset
        return {"rows": self.mix(self.embed(ids)) + self.total, "twice": offset * 2}


def model():
    torch.manual_seed(0)
    return Model().eval(), (torch.tensor([1, 2]), torch.randn(4))
