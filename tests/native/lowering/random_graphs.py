"""Seeded random graphs of views, broadcasts, pointwise operators, reductions and matmuls."""

import random

import torch
from torch.nn import functional as F

EDGES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65)
MOST_ELEMENTS = 40_000


def _step(rng, x, earlier):
    """Return a random function of (the latest value, all values) that is valid for `x`."""
    axis, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    size, keep = x.shape[axis], rng.random() < 0.5 or x.dim() == 1
    start, stride, repeats = rng.randrange(size), rng.randint(1, 3), rng.choice((2, 3, 16))
    factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    padding = rng.randint(0, 17), rng.randint(0, 3)
    partner = rng.choice([number for number, value in enumerate(earlier) if _broadcasts(value.shape, x.shape)])
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    weight = torch.randn(x.shape[-1], rng.choice(EDGES), generator=generator) / x.shape[-1] ** 0.5
    chosen = torch.randint(size, (rng.choice(EDGES),), generator=generator)
    return rng.choice(
        [
            lambda x, _: x.transpose(axis, other),
            lambda x, _: x.unflatten(axis, (factor, -1)),
            lambda x, _: x.flatten(min(axis, other), max(axis, other)),
            lambda x, _: x.reshape(x.shape[::-1]),
            lambda x, _: x.movedim(axis, 0)[start::stride].movedim(0, axis),
            lambda x, _: x.flip(axis),
            lambda x, _: x.roll(start, axis),
            lambda x, _: x.repeat_interleave(repeats, axis),
            lambda x, _: x.unsqueeze(axis).expand(*x.shape[:axis], repeats, *x.shape[axis:]),
            lambda x, _: x.index_select(axis, chosen),
            lambda x, _: F.pad(x, padding, value=0.5),
            lambda x, _: torch.cat([x.tanh(), x], axis),
            lambda x, _: F.gelu(x),
            lambda x, _: x.sin().abs(),
            lambda x, values: x + values[partner],
            lambda x, values: x * values[partner].sigmoid(),
            lambda x, values: torch.maximum(x, values[partner]),
            lambda x, _: x.mean(axis, keep),
            lambda x, _: x.amax(axis, keep),
            lambda x, _: x - x.mean(axis, True),
            lambda x, _: x * (x.square().mean(-1, True) + 1).rsqrt(),
            lambda x, _: x.cumsum(axis) / size,
            lambda x, _: x.softmax(axis),
            lambda x, _: F.layer_norm(x, x.shape[-1:], eps=0.1),
            lambda x, _: x @ weight,
            lambda x, _: (x @ weight).relu(),
            lambda x, _: x @ x.mT / x.shape[-1] if x.dim() > 1 else x,
        ]
    )


def _broadcasts(shape, target):
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def random_graph(seed):
    """Return a function of eight random steps, and its input."""
    rng = random.Random(seed)
    shape = [rng.choice(EDGES[:8] if axis > 1 else EDGES) for axis in range(rng.randint(1, 4))][::-1]
    values = [torch.randn(shape, generator=torch.Generator().manual_seed(seed))]
    steps = []
    while len(steps) < 8:
        step = _step(rng, values[-1], values)
        result = step(values[-1], values)
        if result.numel() <= max(MOST_ELEMENTS, values[-1].numel()) and result.dim() <= 5:
            steps.append(step)
            values.append(result)
    second_output = rng.randrange(len(values))

    def forward(x):
        results = [x]
        for step in steps:
            results.append(step(results[-1], results))
        return results[-1], results[second_output]

    return forward, values[0]
