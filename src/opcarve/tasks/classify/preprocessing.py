"""Finding out what an image processor does by trying it, and the audit of its settings.

Processors differ in which of their settings they heed, and in what order. So the map of colours is measured on plain
pictures, and of the usual ways to resize, the one that gives the processor's result is taken.
"""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opcarve.errors import InputError, cause_of
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.pictures import Preprocessor
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.processors import ProcessorSettings

if TYPE_CHECKING:
    from PIL.Image import Image

KNOWN_SETTINGS = {
    *("do_resize", "size", "resample", "default_to_square", "crop_pct", "size_divisor", "do_center_crop", "crop_size"),
    *("do_pad", "pad_size", "do_thumbnail", "do_align_long_axis", "patch_size", "max_num_patches", "do_pan_and_scan"),
    *("pan_and_scan_max_num_crops", "pan_and_scan_min_crop_size", "pan_and_scan_min_ratio_to_activate"),
    *("do_convert_rgb", "do_rescale", "rescale_factor", "rescale_offset", "do_normalize", "image_mean", "image_std"),
    *("include_top", "do_flip_channel_order", "do_color_quantize", "clusters", "data_format", "input_data_format"),
    *("do_reduce_labels", "image_seq_length", "device", "disable_grouping", "return_tensors"),
}
"""The settings whose whole effect shows on the synthetic pictures. One that is new might act only on others."""

_SYNTHETIC_SIZES = ((347, 230), (201, 415), (37, 41), (1500, 1100), (420, 30), (30, 420))
"""These are smaller and larger than a model takes, and some are narrow enough to meet a limit on the longer edge."""
_DEFAULT_CROP_SHARE = 224 / 256
_BILINEAR = 2


def synthetic_pictures(mode: str) -> dict[str, "Image"]:
    """Return seeded patches of colour, with some grain so that a shift by one pixel shows."""
    from PIL import Image

    generator = np.random.default_rng(0)
    pictures = {}
    for width, height in _SYNTHETIC_SIZES:
        patches = Image.fromarray(generator.integers(0, 232, (6, 7, 3), np.uint8)).resize((width, height))
        grainy = np.asarray(patches).clip(max=231) + generator.integers(0, 24, (height, width, 3), np.uint8)
        pictures[f"a picture of {width}×{height}"] = Image.fromarray(grainy).convert(mode)
    return pictures


def processed(processor: Any, picture: "Image") -> Array:
    """Return the pixel values that transformers' processor makes of one picture."""
    return np.asarray(processor(images=picture, return_tensors="np")["pixel_values"], np.float32)


def pixels_are_equal(actual: Array, expected: Array) -> bool:
    """Return whether two arrays of pixel values differ by no more than rounding."""
    allowed = 1e-5 * np.abs(expected).max() + 1e-6
    return actual.shape == expected.shape and bool(np.abs(actual - expected).max() <= allowed)


def _colour_map(processor: Any, mode: str) -> dict[str, Any]:
    """Measure the processor's `matrix` and `offset`, on a black picture and on one of each pure colour."""
    from PIL import Image

    def centre(colour: tuple[int, ...]) -> Array:
        values = processed(processor, Image.new(mode, (64, 64), colour))[0].astype(np.float64)
        return np.asarray(values[:, values.shape[1] // 2, values.shape[2] // 2])

    black = centre((0,) * len(mode))
    pure_colours = (255 * np.eye(len(mode), dtype=int)).tolist()
    columns = [(centre(tuple(colour)) - black) / 255 for colour in pure_colours]
    return {"matrix": np.stack(columns, axis=1).tolist(), "offset": black.tolist()}


def _ways_to_resize(processor: Any) -> Iterator[int | list[int]]:
    """Yield each value of `Preprocessor.resize` that the processor's `size` could mean."""
    stated = dict(processor.size or {})
    for share in (1, getattr(processor, "crop_pct", None) or _DEFAULT_CROP_SHARE):
        if stated.get("height"):
            yield [int(stated["height"] / share), int(stated["width"] / share)]
        if edge := stated.get("shortest_edge") or stated.get("height"):
            yield int(edge / share)
            yield [int(edge / share)] * 2


def _reproduce(processor: Any, pictures: Collection["Image"], label: str) -> Preprocessor | None:
    """Return a preprocessor that gives the processor's pixels on all the pictures, or None if there is none."""
    mode = next(iter(pictures)).mode
    try:
        expected = [processed(processor, picture) for picture in pictures]
        if expected[0].ndim != 4:
            return None
        colours = _colour_map(processor, mode)
    except Exception as error:
        raise InputError(f"the image processor of {label} fails: {cause_of(error)}; correct its settings") from error
    resample = _BILINEAR if processor.resample is None else int(processor.resample)
    for resize in _ways_to_resize(processor):
        preprocessor = Preprocessor(
            mode=mode, resize=resize, resample=resample, size=list(expected[0].shape[2:]), **colours
        )
        if all(map(pixels_are_equal, map(preprocessor.pixel_values, pictures), expected)):
            return preprocessor
    return None


def _settings_at_fault(settings: ProcessorSettings, pictures: Collection["Image"], label: str) -> list[str]:
    """Return the fewest stated settings without which the processor can be reproduced, if there are any."""

    def works_without(names: list[str]) -> bool:
        try:
            return _reproduce(settings.without(names), pictures, label) is not None
        except ValueError:  # The rest of the settings make no sense without these.
            return False

    suspects = settings.stated_fields()
    if not works_without(suspects):
        return []
    for name in list(suspects):
        fewer = [suspect for suspect in suspects if suspect != name]
        if works_without(fewer):
            suspects = fewer
    return suspects


def find_preprocessor(checkpoint: Checkpoint, pictures: Collection["Image"]) -> tuple[Any, Preprocessor]:
    """Return the reference's processor and the preprocessor that gives its pixels, or refuse the build."""
    settings = ProcessorSettings(checkpoint, "AutoImageProcessor", backend="pil")
    label = checkpoint.label
    settings.audit(KNOWN_SETTINGS, {})
    departure = f"its {settings.name} does other things than resize, crop to a fixed size and map colours"
    preprocessor = _reproduce(settings.reference(), pictures, label)
    if preprocessor is None:
        for name in _settings_at_fault(settings, pictures, label):
            checkpoint.audit.note_unhonoured(name, f"{name}={settings.stated[name]!r:.60}, with which {departure},")
        checkpoint.audit.raise_if_refused()
        preprocessor = _reproduce(settings.reference(), pictures, label)
    if preprocessor is None:
        raise InputError(f"--task classify cannot take {label}, since {departure}; build the model without --task")
    return settings.reference(), preprocessor
