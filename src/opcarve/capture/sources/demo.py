"""This is the model that `demo` names: a small image classifier with convolutions, attention and norms."""

import torch
from torch import nn
from torch.nn import functional


class Demo(nn.Module):
    """The demo cuts an image into patches, mixes them by one block of attention, and gives ten probabilities."""

    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.patches = nn.Conv2d(32, width, 2, stride=2)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.head = nn.Linear(width, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(self.stem(image)).flatten(2).transpose(1, 2)
        query, key, value = self.qkv(self.norm(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.softmax(self.head(tokens.mean(1)), -1)


def model() -> tuple[nn.Module, tuple[torch.Tensor]]:
    """Return the model and an example, both seeded. The caller's random state is left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Demo().eval(), (torch.randn(1, 3, 32, 32),)
