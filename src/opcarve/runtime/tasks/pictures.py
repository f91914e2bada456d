"""Reading a picture in any of its forms, and preprocessing it into a model's pixel values."""

import io
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...common import extras
from ...common.paths import user_path
from ...errors import InputError, first_line
from ..arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_RESIZED_PIXELS = 100_000_000
_CHANNEL_COUNTS = (1, 3, 4)
_ACCEPTED_FORMS = "a path, a file's bytes, an open file, a PIL image, or uint8 [height, width, 3]"


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | bytes | bytearray) or hasattr(value, "read")


def is_picture(value: Any) -> bool:
    """Return whether the value is one picture, and not several."""
    if _is_file(value) or hasattr(value, "getexif"):  # This knows a PIL image without importing Pillow.
        return True
    if isinstance(value, np.ndarray):
        return value.ndim <= 3 and value.dtype.kind not in "OU"
    return hasattr(value, "__dlpack__") and value.ndim <= 3  # A tensor, as torchvision reads a picture.


def _from_array(source: Any, label: str) -> "Image":
    """Return an array as a picture. Its channels are the last axis, or the first if the last is too long for them."""
    from PIL import Image

    pixels = np.asarray(source)
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS and pixels.shape[2] > max(_CHANNEL_COUNTS):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_16_bit_grey = pixels.dtype.name == "uint16" and pixels.ndim == 2
    if pixels.dtype != np.uint8 and not is_16_bit_grey:
        raise InputError(f"{label} is an array of {pixels.dtype}; give {_ACCEPTED_FORMS}")
    if pixels.ndim < 2 or (pixels.ndim == 3 and pixels.shape[2] > max(_CHANNEL_COUNTS)):
        raise InputError(f"{label} has shape {list(pixels.shape)}; give [height, width, 3] or [3, height, width]")
    return Image.fromarray(pixels)


def _eight_bit(picture: "Image", label: str) -> "Image":
    """Scale a grey picture of 16 or 32 bits, or of floats, to 8 bits. Pillow's conversion would clip it at 255.

    Such a picture does not say which value is white. It is taken to be the usual one next above the brightest pixel,
    unless the picture would then be nearly black, as one of 12 bits would be among 16.
    """
    from PIL import Image

    greys = np.asarray(picture)
    darkest, brightest = greys.min(), greys.max()
    low_white, high_white = (1, 255) if picture.mode == "F" else (255, 65_535)
    would_be_nearly_black = low_white < brightest < high_white / 16
    if darkest < 0 or would_be_nearly_black or not brightest <= high_white:  # NaN fails the last test.
        raise InputError(
            f"{label} has grey levels from {darkest:g} to {brightest:g}, so it is not clear which are black and white; "
            f"scale them to run from 0 to {low_white} or to {high_white}"
        )
    white = low_white if brightest <= low_white else high_white
    return Image.fromarray((greys * np.float32(255 / white)).round().astype(np.uint8))


def _open_upright(source: Any, label: str) -> "Image":
    """Open a picture, and turn it as its EXIF data says."""
    from PIL import Image, ImageOps

    if not _is_file(source):
        return ImageOps.exif_transpose(source) if isinstance(source, Image.Image) else _from_array(source, label)
    if isinstance(source, io.TextIOBase):
        raise InputError(f"{label} is open as text; open it with 'rb'")
    if isinstance(source, bytes | bytearray):
        source = io.BytesIO(source)
    with Image.open(user_path(source) if isinstance(source, str | os.PathLike) else source) as opened:
        return ImageOps.exif_transpose(opened)


def read_picture(source: Any, mode: str, label: str) -> "Image":
    """Return the picture upright and in Pillow's `mode`. Transparency is dropped, as transformers drops it."""
    extras.require("pictures", "reading a picture")
    if not is_picture(source):
        raise InputError(f"{label} is of type {type(source).__name__}; give {_ACCEPTED_FORMS}")
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else label
    try:
        picture = _open_upright(source, label)
        if 0 in picture.size:
            raise InputError(f"{label} has no pixels; leave it out")
        if picture.mode.startswith(("I", "F")):
            picture = _eight_bit(picture, label)
        return picture.convert(mode)
    except InputError:
        raise
    except Exception as error:  # Each of Pillow's formats has errors of its own.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {label} as a picture: {cause}; give a whole JPEG, PNG or the like") from error


@dataclass(frozen=True, kw_only=True)
class Preprocessor:
    """A preprocessor resizes a picture, crops its centre, and maps each pixel to `matrix @ pixel + offset`."""

    mode: str
    resize: int | list[int]
    """The length of the shorter edge, or the height and the width."""
    resample: int
    """One of Pillow's filters."""
    size: list[int]
    """The height and the width that the model takes."""
    matrix: list[list[float]]
    offset: list[float]

    def _resized_size(self, width: int, height: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize[1], self.resize[0]
        longer = int(self.resize * max(width, height) / min(width, height))
        if longer * self.resize > MAX_RESIZED_PIXELS:
            raise InputError(f"a picture of {width}×{height} is too narrow to be resized for the model; crop it")
        return (self.resize, longer) if width <= height else (longer, self.resize)

    def pixel_values(self, picture: "Image") -> Array:
        """Return the model's input for the picture, as float32 [1, channels, height, width]."""
        resized = picture.resize(self._resized_size(*picture.size), self.resample)
        height, width = self.size
        left, top = (resized.width - width) // 2, (resized.height - height) // 2
        pixels = np.asarray(resized.crop((left, top, left + width, top + height))).reshape(height * width, -1)
        # einsum, because a matrix product would wake NumPy's own threads, which then spin beside the model's.
        values = np.einsum("oc,cp->op", np.array(self.matrix, np.float32), pixels.T.astype(np.float32, order="C"))
        return np.asarray(values + np.array(self.offset, np.float32)[:, None]).reshape(1, -1, height, width)
