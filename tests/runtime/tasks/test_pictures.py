"""Reading a picture in each of its forms."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from opcarve.errors import InputError
from opcarve.runtime.tasks.pictures import is_picture, read_picture

COLOURS = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)
GREYS = COLOURS[..., 0]


def saved(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file


def read(source):
    assert is_picture(source)
    return np.asarray(read_picture(source, "RGB", "the picture"))


def test_every_form_of_a_picture_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "picture.png").write_bytes(saved(COLOURS).getvalue())
    channels_first = COLOURS.transpose(2, 0, 1)
    with path.open("rb") as file:
        for source in (path, file, saved(COLOURS), COLOURS, channels_first, torch.tensor(channels_first)):
            np.testing.assert_array_equal(read(source), COLOURS)
        assert not file.closed
    assert not is_picture(COLOURS[None]) and not is_picture(torch.tensor(COLOURS[None]))


def test_grey_pictures_of_any_depth_give_the_pixels_of_8_bits():
    deep = GREYS.astype(np.uint16) * 257
    for source in (
        *(saved(deep, kind) for kind in ("PNG", "TIFF", "PPM")),
        *(saved(greys, "TIFF") for greys in (deep.astype(">u2"), deep.astype(np.int32), GREYS.astype(np.uint16))),
        *(saved(greys, "TIFF") for greys in (GREYS / np.float32(255), GREYS.astype(np.float32))),
        *(deep, Image.fromarray(deep), GREYS[None], GREYS[..., None]),
    ):
        np.testing.assert_array_equal(read(source), np.stack([GREYS] * 3, axis=-1))


@pytest.mark.parametrize(
    "greys",
    [
        GREYS.astype(np.uint16) * 16,
        GREYS.astype(np.int32) - 100,
        GREYS.astype(np.int32) << 20,
        GREYS / np.float32(200),
        GREYS * np.float32(3),
        GREYS * np.float32("nan"),
    ],
)
def test_grey_levels_with_no_clear_white_are_refused(greys):
    with pytest.raises(InputError, match="not clear which are black and white"):
        read(saved(greys, "TIFF"))


def test_what_is_no_picture_gets_its_own_cause():
    for source, message in (
        (np.zeros((5, 8, 8), np.uint8), r"has shape \[5, 8, 8\]"),
        (np.zeros(8, np.uint8), r"has shape \[8\]"),
        (torch.zeros(3, 8, 8), "is an array of float32"),
        (io.StringIO("words"), "open it with 'rb'"),
    ):
        with pytest.raises(InputError, match=message):
            read(source)
