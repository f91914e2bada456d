"""The recipe of a classifier of pictures, whose reference is transformers' pipeline."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.common import extras
from opcarve.reference.raw_samples import as_pictures
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.classify import ENTRY, Classifier
from opcarve.runtime.tasks.pictures import read_picture
from opcarve.tasks.classify.preprocessing import find_preprocessor, pixels_are_equal, processed, synthetic_pictures
from opcarve.tasks.classify.scores import Answer, compare_answers, labels_of, pipeline_activation
from opcarve.tasks.recipe import Comparison, Recipe, Request, exact_comparison
from opcarve.tasks.shared.measures import LABEL_AGREEMENT

if TYPE_CHECKING:
    from PIL.Image import Image

LOADER = "AutoModelForImageClassification"
_SOFTMAX_AGREEMENT = replace(LABEL_AGREEMENT, bound=0.8, bound_with_4_bits=0.6)
"""This is looser than for texts: an unclear picture spreads its probability over many labels, and all of them move."""
_EXIF_ORIENTATION = 0x0112
_TURNED_RIGHT = 6


class Logits(nn.Module):
    """The entry, which takes one preprocessed picture and returns [1, labels]."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=pixel_values, return_dict=True).logits
        return logits


def _turned_and_transparent(picture: "Image") -> "Image":
    """Return a copy with an alpha channel and an EXIF orientation, both of which preprocessing must deal with."""
    copy = picture.convert("RGBA")
    copy.putalpha(picture.getchannel(0))
    exif = copy.getexif()
    exif[_EXIF_ORIENTATION] = _TURNED_RIGHT
    copy.info["exif"] = exif.tobytes()
    return copy


def _run_pipeline(pipeline: Any, picture: "Image", mode: str) -> tuple[Array, Answer]:
    """Return the pipeline's pixel values and answer. It turns every image to RGB, so a grey model gets an array."""
    source = np.asarray(picture)[None] if mode == "L" else picture
    pixel_values = pipeline.preprocess(source).pixel_values.numpy()
    return pixel_values, pipeline(source, top_k=pipeline.model.config.num_labels)


def prepare(request: Request) -> Recipe:
    """Return the recipe of a classifier of pictures."""
    import transformers

    extras.require("pictures", "a classifier of pictures")
    checkpoint = request.checkpoint
    mode = "L" if getattr(checkpoint.config, "num_channels", 3) == 1 else "RGB"
    user_sources = as_pictures(request.samples)
    synthetic = synthetic_pictures(mode)
    processor, preprocessor = find_preprocessor(checkpoint, synthetic.values())
    first_synthetic = next(iter(synthetic.values()))
    if mode == "RGB":
        synthetic["a turned and transparent picture"] = _turned_and_transparent(first_synthetic)

    def as_tensor(picture: "Image") -> Tensor:
        return torch.from_numpy(processed(processor, picture)).contiguous()

    def user_pictures() -> Iterator[tuple[str, "Image"]]:
        """Read the user's pictures one at a time, since photographs are large."""
        return ((label, read_picture(source, mode, label)) for label, source in user_sources.items())

    samples = [as_tensor(picture) for _, picture in user_pictures()]
    model = checkpoint.load_model()
    activation = pipeline_activation(checkpoint.config)
    with quiet_transformers():
        pipeline = transformers.pipeline("image-classification", model=model, image_processor=processor, device="cpu")

    def compare(network: Classifier) -> Iterator[Comparison]:
        for label, picture in chain(synthetic.items(), user_pictures()):
            expected_pixels, expected = _run_pipeline(pipeline, picture, mode)
            pixels = network.preprocessor.pixel_values(read_picture(picture, mode, label))
            yield exact_comparison(label, pixels_are_equal(pixels, expected_pixels), "the pixel values differ")
            comparison = compare_answers(label, network.classify(picture), expected)
            if user_sources and label in synthetic:  # These lie outside the ranges that were calibrated.
                comparison = replace(comparison, figure=None)
            yield comparison

    example = samples[0] if samples else as_tensor(first_synthetic)
    return Recipe(
        entries={ENTRY: EagerModel(Logits(model).eval(), (example,), {})},
        entry_samples={ENTRY: [{"pixel_values": sample} for sample in samples]},
        settings={
            "labels": labels_of(checkpoint.config),
            "activation": activation,
            "pictures": asdict(preprocessor),
            "ranking": {"refusal": "the model takes pictures; call classify"},
        },
        reference="transformers' pipeline",
        compare=compare,
        measure=_SOFTMAX_AGREEMENT if activation == "softmax" else LABEL_AGREEMENT,
    )
