"""Channel equalisation for weights in blocks: the factor by which each input channel is divided.

A block's rounding error is spread evenly over its channels, in proportion to the block's size. Dividing an input
channel by `f` and multiplying the weight's by `f` moves error between the two. The product of both errors is least
where `f` is the fourth root of the channel's importance over its weights' mean square.
"""

from collections.abc import Sequence

import torch

from opcarve.native.ir.steps import MatMul
from opcarve.native.ir.weights import Weight
from opcarve.native.kernels.formats.rotation import MAX_EQUALISATION_FACTOR

_IMPORTANCE_FLOOR = 0.5
"""This share of the median importance is added to every channel's, since a few samples do not show all its uses."""
_SIZE_FLOOR = 1e-4
"""This share of the weights' mean square is added to every channel's, so that one of zeros has a finite factor."""


def _grouped_by_input(weights: Sequence[Weight]) -> list[list[Weight]]:
    """Group the weights that multiply the same tensor. They take the same factors, so that it is quantised once."""
    groups: dict[object, list[Weight]] = {}
    for weight in weights:
        inputs = (step.left for step in weight.readers if isinstance(step, MatMul))
        groups.setdefault(next(inputs, weight), []).append(weight)
    return list(groups.values())


def _mean_squares(weight: Weight) -> torch.Tensor:
    sums = torch.zeros(weight.depth, dtype=torch.float64)
    for part in weight.in_parts():
        sums += part[0].float().square().sum(0)
    return sums / weight.columns


def _factors(group: Sequence[Weight]) -> torch.Tensor | None:
    """Return the factor of each input channel for a group of weights, or None if there is nothing to go by."""
    measured = [(weight, weight.importance.double()) for weight in group if weight.importance is not None]
    if not measured:
        return None
    importance = torch.stack([of_weight for _, of_weight in measured]).sum(0)
    sizes = torch.stack([of_weight.sum() * _mean_squares(weight) for weight, of_weight in measured]).sum(0)
    importance += _IMPORTANCE_FLOOR * importance[importance > 0].median()
    factors = (importance / (sizes + _SIZE_FLOOR * sizes.mean())) ** 0.25
    factors = (factors / factors.min()).clamp(max=MAX_EQUALISATION_FACTOR).float()
    return factors if factors.isfinite().all() else None  # No sample reached the weights, or they are all zeros.


def equalise(weights: Sequence[Weight]) -> None:
    """Give the weights their equalisation factors, from the importance that calibration has measured."""
    for group in _grouped_by_input(weights):
        factors = _factors(group)
        if factors is None:  # Products share their quantised input if they share this very tensor.
            factors = torch.ones(group[0].depth)
        for weight in group:
            weight.equalisation = factors
