"""Round a convolution's filters to int8.

Neighbouring pixels and channels move together, so the errors of their weights add up or cancel. Where it matters,
weights are therefore rounded one after another, each making up for the errors before it, as GPTQ does.
"""

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from opcarve.native.ir.index import example
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats.filters import MOST_IN_A_PAIR, Int8Filters, by_column, in_words, run_of

DEEPEST_COMPENSATED = 1152
"""Time and memory grow with the square of a filter's size, and the errors of a large one average out."""
PATCHES_A_SAMPLE = 256
DAMPING = 0.01


@dataclass
class Patches:
    """The second moments of what lies under a convolution's window, as [groups, depth, depth]."""

    moments: torch.Tensor | float = 0.0
    count: int = 0

    def add(self, step: Convolution, x: torch.Tensor) -> None:
        window = step.window
        x = pad(x, [example(before) for before in reversed(window.before) for _ in range(2)])
        for axis, (size, stride, dilation) in enumerate(zip(window.size, window.stride, window.dilation, strict=True)):
            x = x.unfold(2 + axis, example((size - 1) * dilation + 1), example(stride))[..., :: example(dilation)]
        x = x.movedim(1, -1)
        pixels = x.shape[: 1 + len(window.size)]
        chosen = x[torch.unravel_index(torch.randperm(pixels.numel())[:PATCHES_A_SAMPLE], pixels)]
        rows = torch.unflatten(chosen, -1, (step.groups, -1)).movedim(-2, 0).flatten(2)
        self.moments, self.count = self.moments + rows.mT @ rows, self.count + len(chosen)


def _groups(weight: Weight) -> int:
    step = weight.readers[0]
    assert isinstance(step, Convolution)
    return step.groups


def nearest_levels(weight: Weight, factors: torch.Tensor | None) -> Int8Filters:
    """`factors` has one for each channel of the image. The scales leave room for each pair of weights."""
    run, tensor, groups = run_of(weight), weight.tensor, _groups(weight)
    assert run
    by_weight: torch.Tensor | float = 1.0
    if factors is not None:
        by_output = factors.view(groups, -1).repeat_interleave(tensor.shape[:2].numel() // groups, 0)
        by_weight = by_output.view(*tensor.shape[:2], *[1] * (tensor.dim() - 3), -1)
    words = in_words(tensor * by_weight / 127, run)
    scales = (words[..., ::2] + words[..., 1::2]).abs().amax((2, 3)).maximum(words.abs().amax((2, 3)))
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
    levels = (tensor * by_weight / by_column(scales, tensor)).round().to(torch.int8)
    return Int8Filters(run=run, levels=levels, scales=scales, factors=by_weight)


def _earlier_partners(nearest: Int8Filters) -> dict[int, int]:
    """Of two steps of the depth whose products share 16 bits, the first by the second."""
    one = nearest.levels[:1, :1]
    pairs = in_words(torch.arange(1, one.numel() + 1).view(one.shape), nearest.run).reshape(-1, 2) - 1
    return {second: first for first, second in pairs.tolist() if second >= 0}


def compensated(weight: Weight, nearest: Int8Filters, patches: Patches) -> tuple[Int8Filters, float]:
    """Better levels on the same scales, and the share of the nearest levels' harm that they do."""
    shape, tensor = (_groups(weight), -1, weight.depth), weight.tensor
    factors = (torch.ones_like(tensor) * nearest.factors).reshape(shape)[:, :1].double()
    moments = patches.moments / (factors * factors.mT)
    if not moments.isfinite().all():
        return nearest, 1.0
    # The fewer the patches, the less of what seems to move together really does.
    own = moments.diagonal(dim1=1, dim2=2)
    moments = moments + (own * weight.depth / patches.count + DAMPING * own.mean(1, keepdim=True) + 1e-30).diag_embed()
    # With moments = U Uᵀ, the harm is a sum of squares of which each involves one error and those before it.
    upper = torch.linalg.cholesky(moments.flip(1, 2)).flip(1, 2)
    shares = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.float().contiguous()
    exact = (tensor * nearest.factors / by_column(nearest.scales, tensor)).reshape(shape).mT.contiguous()
    levels, errors, partners = torch.zeros_like(exact), torch.zeros_like(exact), _earlier_partners(nearest)
    for step in range(weight.depth):
        level = (exact[:, step] + (shares[:, step : step + 1, :step] @ errors[:, :step])[:, 0]).round().clamp(-127, 127)
        if step in partners:
            other = levels[:, partners[step]]
            level = level.clamp(-MOST_IN_A_PAIR - other, MOST_IN_A_PAIR - other)
        levels[:, step], errors[:, step] = level, exact[:, step] - level
    before, after = (float((each * (moments.float() @ each)).sum()) for each in (exact - exact.round(), errors))
    if not after < before:
        return nearest, 1.0
    return replace(nearest, levels=levels.mT.reshape(tensor.shape).to(torch.int8)), after / before
