"""Inputs to verify a build on: the examples, and seeded variations of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opcarve.capture.sizes import resized
from opcarve.native.frontend.signature import Signature
from opcarve.records.manifest import DynamicAxis

VARIATIONS = 2
UNBOUNDED_ABOVE = 1 << 20

Inputs = dict[str, Any]


def _varied(example: torch.Tensor, generator: torch.Generator, *, floats_only: bool) -> torch.Tensor:
    """Other values from the example's own range, which the model is likely to accept."""
    if example.numel() == 0 or (floats_only and not example.is_floating_point()):
        return example
    shuffled = example.flatten()[torch.randperm(example.numel(), generator=generator)].reshape(example.shape)
    if example.is_floating_point():
        noise = torch.rand(example.shape, generator=generator)
        if not example.any():  # Zeros would hide every weight.
            return (2 * noise - 1).to(example.dtype)
        return (shuffled.double() * (0.5 + noise / 2)).to(example.dtype)
    low, high = int(example.min()), int(example.max())
    if low == high == 1 and example.dim():  # A mask with nothing masked: pad it.
        length = example.shape[-1]
        kept = torch.randint(1, max(length, 2), (*example.shape[:-1], 1), generator=generator)
        return (torch.arange(length) < kept).to(example.dtype)
    if high - low >= 2**31:
        return shuffled
    return (low + torch.randint(high - low + 1, example.shape, generator=generator)).to(example.dtype)


def _size_choices(axes: Sequence[DynamicAxis]) -> list[dict[int, int]]:
    """Each end of each range, and odd sizes between. Axes reach their upper ends one at a time."""
    slots = {
        axis.slot: [(end - axis.offset) // axis.scale for end in (axis.low, axis.example, axis.high)] for axis in axes
    }
    lows = {slot: low for slot, (low, _, _) in slots.items()}
    tops = {slot: high if high < UNBOUNDED_ABOVE else 2 * example + 17 for slot, (_, example, high) in slots.items()}
    choices = [lows, *({**lows, slot: top} for slot, top in tops.items())]
    for share in (0.08, 0.3):
        choices.append(
            {
                slot: min(top, (lows[slot] + int(min(top - lows[slot], 200) * share) + 1) | 1)
                for slot, top in tops.items()
            }
        )
    return [choice for place, choice in enumerate(choices) if choice and choice not in choices[:place]]


def _at_sizes(examples: Inputs, signature: Signature, sizes: Mapping[int, int]) -> Inputs:
    lengths = {axis.name: axis.scale * sizes[axis.slot] + axis.offset for axis in signature.axes}
    changed = {name: lengths[name] for name in examples if name in lengths}
    shapes = {
        port.name: [lengths[size] if isinstance(size, str) else size or 0 for size in port.shape]
        for port in signature.inputs
    }
    return examples | changed | {name: resized(examples[name], shape) for name, shape in shapes.items()}


def further_inputs(examples: Inputs, signature: Signature) -> Iterator[list[Inputs]]:
    """For each sample, candidates from the most varied to the least; the first that eager accepts is used."""
    generator = torch.Generator().manual_seed(0)
    bases = [examples] * VARIATIONS + [_at_sizes(examples, signature, sizes) for sizes in _size_choices(signature.axes)]
    for base in bases:
        candidates = [
            {
                name: _varied(value, generator, floats_only=gentle) if torch.is_tensor(value) else value
                for name, value in base.items()
            }
            for gentle in (False, True)
        ]
        yield candidates if base is examples else [*candidates, base]
