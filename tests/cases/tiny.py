"""The cheapest model that every command and every target takes."""

import torch


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 300)

    def forward(self, x):
        return self.layer(x).relu()


def model():
    torch.manual_seed(0)
    return Tiny().eval(), (torch.randn(2, 8),)
