"""The builds that the tests of C and Python hosts share."""

import pytest
import torch
from torch import nn

import opcarve


class Counting(nn.Module):
    """The model that host.c describes. Its weights are large enough to be mapped."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(768, 768, bias=False), nn.Linear(768, 768, bias=False)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += 1
        return self.second(self.first(x).relu()), self.count.clone()


@pytest.fixture(scope="session")
def large_builds(tmp_path_factory):
    """Two builds of one model, with different weights."""
    folders = [tmp_path_factory.mktemp("large") for _ in range(2)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        opcarve.build(Counting(), (torch.randn(32, 768),), out=folder, dynamic=["x:0=1..64"])
    return folders
