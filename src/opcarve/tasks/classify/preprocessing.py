"""What an image processor does, found out by trying it, and the account of its settings.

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
from opcarve.tasks.shared.processors import ProcessorFile, processor_fields

if TYPE_CHECKING:
    from PIL.Image import Image

KNOWN = {
    *("do_resize", "size", "resample", "default_to_square", "crop_pct", "size_divisor", "do_center_crop", "crop_size"),
    *("do_pad", "pad_size", "do_thumbnail", "do_align_long_axis", "patch_size", "max_num_patches", "do_pan_and_scan"),
    *("pan_and_scan_max_num_crops", "pan_and_scan_min_crop_size", "pan_and_scan_min_ratio_to_activate"),
    *("do_convert_rgb", "do_rescale", "rescale_factor", "rescale_offset", "do_normalize", "image_mean", "image_std"),
    *("include_top", "do_flip_channel_order", "do_color_quantize", "clusters", "data_format", "input_data_format"),
    *("do_reduce_labels", "image_seq_length", "device", "disable_grouping", "return_tensors"),
}
"""Settings whose whole effect shows on the trial pictures. One that is new might act only on others."""

_TRIAL_SIZES = ((347, 230), (201, 415), (37, 41), (1500, 1100), (420, 30), (30, 420))
"""Smaller and larger than a model takes, and narrow enough to meet a limit on the longer edge."""
_USUAL_CROP = 224 / 256
_BILINEAR = 2


def trial_pictures(mode: str) -> dict[str, "Image"]:
    """Patches of colour with some grain, so that a shift by one pixel shows."""
    from PIL import Image

    generator, pictures = np.random.default_rng(0), {}
    for width, height in _TRIAL_SIZES:
        patches = Image.fromarray(generator.integers(0, 232, (6, 7, 3), np.uint8)).resize((width, height))
        grainy = np.asarray(patches).clip(max=231) + generator.integers(0, 24, (height, width, 3), np.uint8)
        pictures[f"a picture of {width}×{height}"] = Image.fromarray(grainy).convert(mode)
    return pictures


def processed(processor: Any, picture: "Image") -> Array:
    return np.asarray(processor(images=picture, return_tensors="np")["pixel_values"], np.float32)


def are_equal(actual: Array, expected: Array) -> bool:
    allowed = 1e-5 * np.abs(expected).max() + 1e-6
    return actual.shape == expected.shape and bool(np.abs(actual - expected).max() <= allowed)


def _colour_map(processor: Any, mode: str) -> dict[str, Any]:
    from PIL import Image

    def centre(colour: tuple[int, ...]) -> Array:
        values = processed(processor, Image.new(mode, (64, 64), colour))[0].astype(np.float64)
        return np.asarray(values[:, values.shape[1] // 2, values.shape[2] // 2])

    black = centre((0,) * len(mode))
    columns = [(centre(tuple(colour)) - black) / 255 for colour in (255 * np.eye(len(mode), dtype=int)).tolist()]
    return {"matrix": np.stack(columns, axis=1).tolist(), "offset": black.tolist()}


def _ways_to_resize(processor: Any) -> Iterator[int | list[int]]:
    stated = dict(processor.size or {})
    for share in (1, getattr(processor, "crop_pct", None) or _USUAL_CROP):
        if stated.get("height"):
            yield [int(stated["height"] / share), int(stated["width"] / share)]
        if edge := stated.get("shortest_edge") or stated.get("height"):
            yield from (int(edge / share), [int(edge / share)] * 2)


def _reproduce(processor: Any, pictures: Collection["Image"], label: str) -> Preprocessor | None:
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
        preparation = Preprocessor(
            mode=mode, resize=resize, resample=resample, size=list(expected[0].shape[2:]), **colours
        )
        if all(map(are_equal, map(preparation.pixel_values, pictures), expected)):
            return preparation
    return None


def _at_fault(file: ProcessorFile, pictures: Collection["Image"], label: str) -> list[str]:
    """The fewest stated settings without which the processor can be reproduced, or none if that does not help."""

    def works_without(names: list[str]) -> bool:
        try:
            return _reproduce(file.without(names), pictures, label) is not None
        except ValueError:  # The rest of the settings make no sense without these.
            return False

    suspects = sorted(processor_fields(file.kind) & file.stated.keys())
    if not works_without(suspects):
        return []
    for name in list(suspects):
        if works_without(others := [suspect for suspect in suspects if suspect != name]):
            suspects = others
    return suspects


def find_preparation(checkpoint: Checkpoint, pictures: Collection["Image"]) -> tuple[Any, Preprocessor]:
    """The reference's processor, and the preparation that gives its pixels. Refuses the build if there is none."""
    file, label = ProcessorFile(checkpoint, "AutoImageProcessor", backend="pil"), checkpoint.label
    file.audit(KNOWN, {})
    departure = f"its {file.kind.__name__} does other things than resize, crop to a fixed size and map colours"
    if (preparation := _reproduce(file.reference(), pictures, label)) is None:
        for name in _at_fault(file, pictures, label):
            checkpoint.audit.unhonoured(name, f"{name}={file.stated[name]!r:.60}, with which {departure},")
        checkpoint.audit.settle()
        preparation = _reproduce(file.reference(), pictures, label)
    if preparation is None:
        raise InputError(f"--task classify cannot take {label}, since {departure}; build the model without --task")
    return file.reference(), preparation
