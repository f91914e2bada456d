"""Records each weight's format, and gives the weights of a build with `--like` those of the earlier build."""

from collections.abc import Collection, Mapping
from itertools import zip_longest

import torch

from opcarve.native.earlier_build import EarlierBuild, WeightChoice
from opcarve.native.ir.weights import Format, Weight, Weights
from opcarve.native.kernels.formats import BLOCKS, EXACT, UNROTATED_BLOCKS
from opcarve.native.kernels.formats.bfloat16_pairs import BFLOAT16_PAIRS
from opcarve.native.kernels.formats.filters import BYTE_RANGES, Int8Filters
from opcarve.native.kernels.formats.halves import halves_of
from opcarve.native.precision.formats import FormatChoice

_CALIBRATED_FORMATS = (
    *EXACT,
    *BLOCKS.values(),
    *UNROTATED_BLOCKS,
    *halves_of(torch.float16),
    *halves_of(torch.bfloat16),
    BFLOAT16_PAIRS,
)
"""The formats that calibration may give a weight, besides those that its precision offers and int8 filters."""


def label_of(stored_as: Format | None) -> str | None:
    """Return what a manifest records of a format. The names that users see are not all different."""
    return f"{type(stored_as).__name__} {stored_as.name}" if stored_as else None


def record_choices(labels: Mapping[Weight, str | None]) -> list[WeightChoice]:
    """Return the choice for each weight, whose format is final by now, given its label from before it was settled."""
    return [
        WeightChoice(
            shape=list(weight.tensor.shape),
            format=label,
            byte_range=weight.format.byte_range if isinstance(weight.format, Int8Filters) else None,
            note=weight.note,
        )
        for weight, label in labels.items()
    ]


def earlier_choices(earlier: EarlierBuild, weights: Weights) -> dict[Weight, WeightChoice]:
    """Pair the weights with the earlier build's, in the order of their use, or raise InputError."""
    for weight, choice in zip_longest(weights, earlier.choices.weights):
        if weight is None:
            raise earlier.refusal("it multiplies by fewer distinct weights than the library")
        if choice is None or list(weight.tensor.shape) != choice.shape:
            raise earlier.refusal(f"the weight of {weight.name} has no counterpart there, or shares another's")
    return dict(zip(weights, earlier.choices.weights, strict=True))


def had_int8_filters(earlier: EarlierBuild, weights: Weights) -> list[Weight]:
    """Return the weights of the convolutions that the earlier build's calibration put in int8."""
    label = f"{Int8Filters.__name__} {Int8Filters.name}"
    return [weight for weight, choice in earlier_choices(earlier, weights).items() if choice.format == label]


def restore_formats(earlier: EarlierBuild, formats: FormatChoice, settled: Collection[Weight]) -> None:
    """Give each weight that is not `settled` its earlier format, or raise InputError if it cannot take that."""
    by_label = {label_of(candidate): candidate for candidate in (*formats.offered, *_CALIBRATED_FORMATS)}
    for weight, choice in earlier_choices(earlier, formats.build.weights).items():
        if weight not in settled and label_of(weight.format) != choice.format:
            weight.format = stored_as = by_label.get(choice.format)
            if stored_as and not stored_as.takes(weight):
                cause = stored_as.obstacle(weight) or "that format does not suit it"
                difference = f"the library holds the weight of {weight.name} as {stored_as.name}, and {cause}"
                raise earlier.refusal(difference, "check that weight")
        weight.note = choice.note


def restore_byte_ranges(earlier: EarlierBuild, weights: Weights) -> None:
    """Give int8 filters the range of bytes that the earlier kernels take, or raise InputError if they pass it."""
    for weight, choice in earlier_choices(earlier, weights).items():
        if isinstance(weight.format, Int8Filters) and choice.byte_range:
            if BYTE_RANGES.index(weight.format.byte_range) > BYTE_RANGES.index(choice.byte_range):
                difference = f"the int8 weight of {weight.name} has larger codes than the library's kernel takes"
                raise earlier.refusal(difference, "quantise it to the earlier model's range")
            weight.format.byte_range = choice.byte_range
