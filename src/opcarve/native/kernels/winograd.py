"""3×3 convolutions with fewer multiplications (csrc/winograd.h)."""

from collections.abc import Sequence

import torch

from opcarve.native.ir.index import Index, ceil_divide, example, product, unflatten
from opcarve.native.ir.program import Buffer
from opcarve.native.ir.views import move_axis
from opcarve.native.kernels.convolution import Window, without_padding
from opcarve.native.kernels.matmul import in_panels
from opcarve.native.kernels.tiles import PANEL, launch, operand, padded, pointer

_FILTER_TRANSFORMS = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [[1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1]],
}  # fmt: skip
FEWEST_PATCHES = 12
"""With fewer, reading the filters, which the transform makes up to four times as large, takes longer than it saves."""
BLOCK_FLOATS = 160_000
"""A block's transformed inputs and sums, which should stay in the second-level cache."""


def patch_side(weight: Buffer, window: Window, groups: int, pixels: Sequence[Index]) -> int | None:
    """The size of patch that pays for this convolution, if one does. `pixels` is the batch and the output's area."""
    outputs, channels, *taps = weight.shape
    if taps != [3, 3] or groups != 1 or {*window.stride, *window.dilation} != {1} or weight.known is None:
        return None
    if example(channels) % PANEL or min(example(channels), example(outputs)) < 32 or not weight.known.isfinite().all():
        return None
    patches = {
        side: example(product((pixels[0], *(ceil_divide(size, side) for size in pixels[1:])))) for side in (4, 2)
    }
    multiplications = {side: count * (side + 2) ** 2 for side, count in patches.items() if count >= FEWEST_PATCHES}
    best = min(multiplications, key=multiplications.__getitem__, default=None)
    return best if best and multiplications[best] < 0.7 * 9 * example(product(pixels)) else None


def convolve(x: Buffer, weight: Buffer, window: Window, spatial: Sequence[Index], side: int) -> Buffer:
    x, before = without_padding(x, window)
    (batch, channels, *sizes), outputs, points = x.shape, weight.shape[0], (side + 2) ** 2
    filters = weight.known

    def transformed() -> torch.Tensor:
        transform = torch.tensor(_FILTER_TRANSFORMS[side], dtype=torch.float64)
        assert filters is not None
        return in_panels(
            (torch.kron(transform, transform) @ filters.double().permute(2, 3, 1, 0).reshape(9, -1)).view(
                points, *filters.shape[1::-1]
            )
        )

    packed = Buffer((points, ceil_divide(outputs, PANEL), channels, PANEL), torch.float32, "weight", data=transformed)
    block = min(max(BLOCK_FLOATS // (points * (example(channels) + 64)) // 6 * 6, 30), 96)
    pixels = batch, *spatial
    axes = {
        f"{axis}.{name}": values[place]
        for place, axis in enumerate(("down", "across"))
        for name, values in {"input": sizes, "output": spatial, "before": before}.items()
    }
    result = launch(
        "winograd",
        (1, product(pixels), outputs),
        (*pixels, outputs),
        lambda _, pixel, channel: (*unflatten(pixel, pixels), channel),
        padded(channels) + 16 * 64 + points * (block * (channels + 64) + 2 * PANEL),
        channels=channels,
        patch=side,
        patches_per_block=block,
        image=pointer((batch,), operand(move_axis(x, 1, -1), 3), lambda item: (item, 0, 0, 0)),
        filters=pointer((1,), packed, lambda _: (0, 0, 0, 0)),
        **axes,
    )
    return move_axis(result, -1, 1)
