"""A classifier of pictures, by the rules of transformers' pipeline."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.common import extras
from opcarve.reference.raw_samples import as_pictures
from opcarve.runtime.tasks.classify import ENTRY, Classifier
from opcarve.runtime.tasks.pictures import read_picture
from opcarve.tasks.classify.preprocessing import are_equal, find_preparation, processed, trial_pictures
from opcarve.tasks.classify.scores import answers_compared, labels_of, pipeline_activation
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.shared.measures import LABEL_AGREEMENT

if TYPE_CHECKING:
    from PIL.Image import Image

_SOFTMAX_AGREEMENT = replace(LABEL_AGREEMENT, bound=0.8, bound_with_4_bits=0.6)
"""Looser than for texts: an unclear picture spreads its probability over many labels, and each of them moves."""

_EXIF_ORIENTATION, _TURNED_RIGHT = 0x0112, 6


class Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=pixel_values, return_dict=True).logits
        return logits


def _turned_and_transparent(picture: "Image") -> "Image":
    odd = picture.convert("RGBA")
    odd.putalpha(picture.getchannel(0))
    exif = odd.getexif()
    exif[_EXIF_ORIENTATION] = _TURNED_RIGHT
    odd.info["exif"] = exif.tobytes()
    return odd


def _by_pipeline(pipeline: Any, picture: "Image", mode: str) -> tuple[Any, Any]:
    """The pixel values and the answer. The pipeline turns every image to RGB, so a grey model gets an array."""
    given = np.asarray(picture)[None] if mode == "L" else picture
    pixel_values = pipeline.preprocess(given).pixel_values.numpy()
    return pixel_values, pipeline(given, top_k=pipeline.model.config.num_labels)


def prepare(request: Request) -> Recipe:
    import transformers

    extras.require("pictures", "a classifier of pictures")
    checkpoint = request.checkpoint
    mode = "L" if getattr(checkpoint.config, "num_channels", 3) == 1 else "RGB"
    given, made_up = as_pictures(request.samples), trial_pictures(mode)
    processor, preparation = find_preparation(checkpoint, made_up.values())
    first = next(iter(made_up.values()))
    if mode == "RGB":
        made_up["a turned and transparent picture"] = _turned_and_transparent(first)

    def tensor(picture: "Image") -> Tensor:
        return torch.from_numpy(processed(processor, picture)).contiguous()

    def pictures() -> Iterator[tuple[str, "Image"]]:
        """The user's are read one at a time, since photographs are large."""
        yield from made_up.items()
        yield from ((label, read_picture(source, mode, label)) for label, source in given.items())

    samples = [tensor(picture) for label, picture in pictures() if label in given]
    model, activation = checkpoint.model(), pipeline_activation(checkpoint.config)
    with quiet_transformers():
        pipeline = transformers.pipeline("image-classification", model=model, image_processor=processor, device="cpu")

    def compare(network: Classifier) -> Iterator[Comparison]:
        for label, picture in pictures():
            pixel_values, expected = _by_pipeline(pipeline, picture, mode)
            is_equal = are_equal(network.preprocessor.pixel_values(read_picture(picture, mode, label)), pixel_values)
            yield Comparison(label=label, difference=None if is_equal else "the pixel values differ", exact=True)
            comparison = answers_compared(label, network.classify(picture), expected)
            if given and label not in given:  # Made-up pictures lie outside the ranges that were calibrated.
                comparison = replace(comparison, figure=None)
            yield comparison

    return Recipe(
        entries={ENTRY: EagerModel(Logits(model).eval(), (samples[0] if samples else tensor(first),), {})},
        entry_samples={ENTRY: [{"pixel_values": sample} for sample in samples]},
        settings={
            "labels": labels_of(checkpoint.config),
            "activation": activation,
            "pictures": asdict(preparation),
        },
        reference="transformers' pipeline",
        compare=compare,
        measure=_SOFTMAX_AGREEMENT if activation == "softmax" else LABEL_AGREEMENT,
    )
