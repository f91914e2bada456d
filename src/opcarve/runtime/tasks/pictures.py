"""A picture to a model's pixel values."""

import io
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opcarve import extras
from opcarve.errors import InputError, first_line
from opcarve.files import user_path
from opcarve.runtime.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_RESIZED_PIXELS = 100_000_000


def is_picture(value: Any) -> bool:
    """Whether this is one picture, not several. Pillow's images are known by their method, to spare its import."""
    is_array = isinstance(value, np.ndarray) and value.ndim <= 3 and value.dtype.kind not in "OU"
    return is_array or isinstance(value, str | os.PathLike | bytes) or hasattr(value, "getexif")


def read_picture(source: Any, mode: str, label: str) -> "Image":
    """Upright, as its EXIF data says, and in Pillow's `mode`. Transparency is dropped, as transformers drops it."""
    extras.require("pictures", "reading a picture")
    from PIL import Image, ImageOps

    if not is_picture(source) or (isinstance(source, np.ndarray) and source.dtype != np.uint8):
        kind = f"an array of {source.dtype}" if isinstance(source, np.ndarray) else f"of type {type(source).__name__}"
        raise InputError(f"{label} is {kind}; give a path, a file's bytes, a PIL image, or uint8 [height, width, 3]")
    try:
        if isinstance(source, str | os.PathLike | bytes):
            label = label if isinstance(source, bytes) else os.fspath(source)
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else user_path(source)) as opened:
                picture = ImageOps.exif_transpose(opened).convert(mode)
        else:
            given = Image.fromarray(source) if isinstance(source, np.ndarray) else source
            picture = ImageOps.exif_transpose(given).convert(mode)
    except Exception as error:  # Each of Pillow's formats has errors of its own.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {label} as a picture: {cause}; give a whole JPEG, PNG or the like") from error
    if 0 in picture.size:
        raise InputError(f"{label} has no pixels; leave it out")
    return picture


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """A picture is resized, cropped about its centre, and each pixel mapped to `matrix @ pixel + offset`."""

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
        """float32 [1, channels, height, width]."""
        resized = picture.resize(self._resized_size(*picture.size), self.resample)
        height, width = self.size
        left, top = (resized.width - width) // 2, (resized.height - height) // 2
        pixels = np.asarray(resized.crop((left, top, left + width, top + height))).reshape(height * width, -1)
        # einsum, because a matrix product would wake NumPy's own threads, which then spin beside the model's.
        values = np.einsum("oc,cp->op", np.array(self.matrix, np.float32), pixels.T.astype(np.float32, order="C"))
        return np.asarray(values + np.array(self.offset, np.float32)[:, None]).reshape(1, -1, height, width)
