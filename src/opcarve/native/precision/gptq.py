"""Rounds a convolution's filters to int8, either to the nearest codes or GPTQ-style.

Neighbouring pixels and channels are correlated, so the errors of their weights add up or cancel. GPTQ-style rounding
takes the weights one after another, and lets each compensate for the errors of those before it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from opcarve.native.ir.index import example
from opcarve.native.ir.steps import Convolution
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats.filters import MAX_PAIR_SUM, Int8Filters, by_column, in_words, run_of

MAX_GPTQ_DEPTH = 1152
"""Time and memory grow with the square of a filter's size, and the errors of a large one average out."""
_PATCHES_PER_SAMPLE = 256
_DAMPING = 0.01
"""The share of the moments' mean diagonal that is added to it, so that they can be factorised."""


@dataclass
class InputMoments:
    """InputMoments holds the second moments of the patches under a convolution's window: GPTQ's Hessian."""

    moments: torch.Tensor | float = 0.0
    """The sums of products, as [groups, depth, depth]."""
    count: int = 0
    """The number of patches in those sums."""

    def add(self, step: Convolution, x: torch.Tensor) -> None:
        """Add some patches of the input `x`, chosen at random."""
        window = step.window
        x = pad(x, [example(before) for before in reversed(window.before) for _ in range(2)])
        for axis, (size, stride, dilation) in enumerate(zip(window.size, window.stride, window.dilation, strict=True)):
            span = example((size - 1) * dilation + 1)
            x = x.unfold(2 + axis, span, example(stride))[..., :: example(dilation)]
        x = x.movedim(1, -1)
        pixels = x.shape[: 1 + len(window.size)]
        patches = x[torch.unravel_index(torch.randperm(pixels.numel())[:_PATCHES_PER_SAMPLE], pixels)]
        rows = torch.unflatten(patches, -1, (step.groups, -1)).movedim(-2, 0).flatten(2)
        self.moments = self.moments + rows.mT @ rows
        self.count += len(patches)


def _groups(weight: Weight) -> int:
    step = weight.readers[0]
    assert isinstance(step, Convolution)
    return step.groups


def round_to_nearest(weight: Weight, factors: torch.Tensor | None) -> Int8Filters:
    """Quantise filters, after multiplying each input channel by its equalisation factor, if there are any.

    The scales leave room for the sum of each pair of weights.
    """
    run, tensor, groups = run_of(weight), weight.tensor, _groups(weight)
    assert run
    by_weight: torch.Tensor | float = 1.0
    if factors is not None:
        by_output = factors.view(groups, -1).repeat_interleave(tensor.shape[:2].numel() // groups, 0)
        by_weight = by_output.view(*tensor.shape[:2], *[1] * (tensor.dim() - 3), -1)
    words = in_words(tensor * by_weight / 127, run)
    pair_sums = words[..., ::2] + words[..., 1::2]
    scales = pair_sums.abs().amax((2, 3)).maximum(words.abs().amax((2, 3)))
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
    codes = (tensor * by_weight / by_column(scales, tensor)).round().to(torch.int8)
    return Int8Filters(run=run, codes=codes, scales=scales, factors=by_weight)


def _earlier_partners(filters: Int8Filters) -> dict[int, int]:
    """Return, for the second of two weights of a filter whose products share 16 bits, the position of the first."""
    first_filter = filters.codes[:1, :1]
    numbered = torch.arange(1, first_filter.numel() + 1).view(first_filter.shape)  # From 1, since padding is 0.
    pairs = in_words(numbered, filters.run).reshape(-1, 2) - 1
    return {second: first for first, second in pairs.tolist() if second >= 0}


def error_feedback(moments: torch.Tensor) -> torch.Tensor:
    """Return the share of each earlier weight's error that a weight makes up for, as a strictly lower triangle."""
    # With moments = U Uᵀ, the output's error is a sum of squares, each of one weight's error and those before it.
    upper = torch.linalg.cholesky(moments.flip(-2, -1)).flip(-2, -1)
    feedback: torch.Tensor = (upper / upper.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)).mT
    return feedback.float().contiguous().tril_(-1)


def _round_in_order(exact: torch.Tensor, moments: torch.Tensor, partners: Mapping[int, int]) -> torch.Tensor:
    """Round [groups, depth, outputs] along the depth, letting each step compensate for the errors before it."""
    feedback = error_feedback(moments)
    codes, errors = torch.zeros_like(exact), torch.zeros_like(exact)
    for step in range(exact.shape[1]):
        correction = (feedback[:, step : step + 1, :step] @ errors[:, :step])[:, 0]
        code = (exact[:, step] + correction).round().clamp(-127, 127)
        if step in partners:
            partner = codes[:, partners[step]]
            code = code.clamp(-MAX_PAIR_SUM - partner, MAX_PAIR_SUM - partner)
        codes[:, step], errors[:, step] = code, exact[:, step] - code
    return codes


def round_with_gptq(weight: Weight, nearest: Int8Filters, inputs: InputMoments) -> tuple[Int8Filters, float]:
    """Return better codes on the same scales, and their estimated error as a share of the nearest codes'."""
    tensor = weight.tensor
    shape = _groups(weight), -1, weight.depth
    factors = (torch.ones_like(tensor) * nearest.factors).reshape(shape)[:, :1].double()
    moments = inputs.moments / (factors * factors.mT)
    if not moments.isfinite().all():
        return nearest, 1.0
    # The fewer the patches, the less of what seems correlated really is.
    diagonal = moments.diagonal(dim1=1, dim2=2)
    damping = diagonal * weight.depth / inputs.count + _DAMPING * diagonal.mean(1, keepdim=True) + 1e-30
    moments = moments + damping.diag_embed()
    exact = (tensor * nearest.factors / by_column(nearest.scales, tensor)).reshape(shape).mT.contiguous()
    codes = _round_in_order(exact, moments, _earlier_partners(nearest))

    def output_error(errors: torch.Tensor) -> float:
        return float((errors * (moments.float() @ errors)).sum())

    before, after = output_error(exact - exact.round()), output_error(exact - codes)
    if not after < before:
        return nearest, 1.0
    return replace(nearest, codes=codes.mT.reshape(tensor.shape).to(torch.int8)), after / before
