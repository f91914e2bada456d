"""A classifier of pictures, with what its image processor does found out by trying it.

Processors differ in which of their settings they heed, and in what order. So the map of colours is measured on plain
pictures, and of the usual ways to resize, the one that gives the processor's result is taken.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from opcarve import extras
from opcarve.capture.source import Source
from opcarve.errors import InputError, cause_of
from opcarve.reference.media import IMAGES
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.classify import ENTRY, Classifier
from opcarve.runtime.tasks.pictures import Preparation, read_picture
from opcarve.tasks.classify.scores import labels_of, pipeline_activation, scores_compared
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.samples import media_among

if TYPE_CHECKING:
    from PIL.Image import Image

_TRIAL_SIZES = ((347, 230), (201, 415), (37, 41))
_USUAL_CROP = 224 / 256


class Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=pixel_values, return_dict=True).logits
        return logits


def _trial_pictures(mode: str) -> dict[str, "Image"]:
    """Patches of colour with some grain, so that a shift by one pixel shows."""
    from PIL import Image

    generator, pictures = np.random.default_rng(0), {}
    for width, height in _TRIAL_SIZES:
        patches = Image.fromarray(generator.integers(0, 232, (6, 7, 3), np.uint8)).resize((width, height))
        grainy = np.asarray(patches).clip(max=231) + generator.integers(0, 24, (height, width, 3), np.uint8)
        pictures[f"a picture of {width}×{height}"] = Image.fromarray(grainy).convert(mode)
    return pictures


def _processed(processor: Any, picture: "Image") -> Array:
    return np.asarray(processor(images=picture, return_tensors="np")["pixel_values"], np.float32)


def _colour_map(processor: Any, mode: str) -> dict[str, Any]:
    from PIL import Image

    def centre(colour: tuple[int, ...]) -> Array:
        values = _processed(processor, Image.new(mode, (64, 64), colour))[0].astype(np.float64)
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


def _difference(preparation: Preparation, processor: Any, picture: "Image") -> str | None:
    actual, expected = preparation.pixel_values(picture), _processed(processor, picture)
    is_equal = (
        actual.shape == expected.shape and np.abs(actual - expected).max() <= 1e-5 * np.abs(expected).max() + 1e-6
    )
    return None if is_equal else "the pixel values differ"


def _find_preparation(processor: Any, mode: str, label: str) -> Preparation:
    pictures = list(_trial_pictures(mode).values())
    try:
        size, colours = list(_processed(processor, pictures[0]).shape[2:]), _colour_map(processor, mode)
    except Exception as error:
        raise InputError(f"the image processor of {label} fails: {cause_of(error)}; correct its settings") from error
    resample = 2 if processor.resample is None else int(processor.resample)  # Pillow's number for bilinear.
    for resize in _ways_to_resize(processor):
        preparation = Preparation(mode=mode, resize=resize, resample=resample, size=size, **colours)
        if not any(_difference(preparation, processor, picture) for picture in pictures):
            return preparation
    raise InputError(
        f"the {type(processor).__name__} of {label} does other things than resize, crop to a fixed size and map "
        "colours, which --task classify does not reproduce; build the model without --task"
    )


def prepare(request: Request) -> Recipe:
    extras.require("pictures", "a classifier of pictures")
    checkpoint = request.checkpoint
    mode = "L" if getattr(checkpoint.config, "num_channels", 3) == 1 else "RGB"
    given = {
        label: read_picture(file, mode, label)
        for label, file in media_among(request.samples, IMAGES, "a picture").items()
    }
    processor = checkpoint.load("AutoImageProcessor", backend="pil")
    preparation = _find_preparation(processor, mode, checkpoint.label)
    activation, labels = pipeline_activation(checkpoint.config), labels_of(checkpoint.config)
    module = Logits(checkpoint.model()).eval()
    pictures = _trial_pictures(mode) | given

    def tensor(picture: "Image") -> Tensor:
        return torch.from_numpy(_processed(processor, picture)).contiguous()

    def compare(network: Classifier) -> Iterator[Comparison]:
        for label, picture in pictures.items():
            yield Comparison(label=label, difference=_difference(network.preparation, processor, picture), exact=True)
            yield scores_compared(label, network.classify(picture), module(tensor(picture))[0], labels, activation)

    return Recipe(
        entries={ENTRY: Source(module, (tensor(next(iter((given or pictures).values()))),), {})},
        entry_samples={ENTRY: [{"pixel_values": tensor(picture)} for picture in given.values()]},
        settings={"labels": labels, "activation": activation, "pictures": asdict(preparation)},
        reference="transformers",
        compare=compare,
    )
