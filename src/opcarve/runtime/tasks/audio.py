"""Reading a file or an array as the samples that a speech model takes: one channel of float32, at the model's rate.

Audio is read in blocks of a second, so its length does not decide how much memory it takes.
"""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

import numpy as np

from ...common import extras
from ...common.paths import user_path
from ...errors import InputError, first_line
from ..arrays import Array
from . import ffmpeg
from .windows import BlockReader

MAX_HOURS = 6
MAX_CHANNELS = 8
RATES = range(1000, 768_001)
MAX_PEAK = 32
"""Floats may overshoot 1. Those that pass this, by 30 dB, are integer samples that were never scaled."""


def _mono(channels: Array) -> Array:
    """Mix [samples, channels] down to their mean, or take one channel if they have opposite polarity and cancel."""
    if channels.shape[1] == 1:
        return channels[:, 0]
    rows = np.ascontiguousarray(channels.T)
    mean = rows.mean(axis=0)
    powers = rows.var(axis=1)
    # The sum of unrelated channels has the sum of their powers, and that of like channels has more.
    if mean.var() * len(rows) ** 2 < powers.sum() / 2:
        first_loud_channel = np.argmax(powers >= powers.max() / 2)
        return np.asarray(rows[first_loud_channel])
    return np.asarray(mean)


def _too_long(label: str) -> InputError:
    return InputError(f"{label} is past the limit of {MAX_HOURS} hours; split it")


def _file_blocks(stream: IO[bytes], rate: int, label: str) -> Iterator[Array]:
    stream.seek(0)
    return map(_mono, ffmpeg.decode(stream, rate, label))


def _seekable(source: Any, label: str, stack: ExitStack) -> IO[bytes]:
    """Return the file as a stream that can be read twice. A pipe is copied to a temporary file."""
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
    try:
        is_path = isinstance(source, str | os.PathLike)
        stream = stack.enter_context(user_path(source).open("rb")) if is_path else source
        # FFmpeg takes a Ctrl-C inside a `read` that is written in Python for the end of the file.
        if isinstance(stream, io.BufferedReader | io.BytesIO) and stream.seekable():
            return stream
        if isinstance(stream, io.TextIOBase):
            raise InputError(f"{label} is open as text; open it with 'rb'")
        if hasattr(stream, "seekable") and stream.seekable():
            stream.seek(0)
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - The stack closes it.
        shutil.copyfileobj(stream, copy)
        return copy
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise ffmpeg.unreadable(label, error) from error


def _as_channels(source: Any, label: str) -> Array:
    """Return the array as [samples, channels], without a copy."""
    try:
        samples = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} is no array of samples ({first_line(error)}); give a path or an array") from error
    if samples.dtype.kind != "f" and samples.dtype.name not in ("int16", "int32"):
        raise InputError(f"{label} holds {samples.dtype.name}; give one path, or floats from -1 to 1, int16 or int32")
    if samples.ndim == 1:
        return samples[:, None]
    if samples.ndim != 2 or not 1 <= min(samples.shape) <= MAX_CHANNELS:
        raise InputError(f"{label} has shape {list(samples.shape)}; give [samples] or [samples, channels]")
    return samples if samples.shape[0] > samples.shape[1] else samples.T


def _full_scale(samples: Array, label: str) -> int:
    """Return the value that stands for 1. An array of int32 may hold samples of 16, 24 or 32 bits."""
    if samples.dtype.kind == "f":
        return 1
    peak = max(-int(samples.min(initial=0)), int(samples.max(initial=0)))
    if peak <= 2**15:
        return 2**15
    # Samples of 16 or 24 bits that were scaled up to 32 have an empty low byte.
    if peak <= 2**23 and np.bitwise_or.reduce(samples, axis=None) & 0xFF:
        raise InputError(
            f"{label} is int32 with a peak of {peak:,}, which may be 24-bit samples or very quiet 32-bit ones; "
            "divide it by 2**23 or 2**31, to give floats from -1 to 1"
        )
    return 2**31


def _array_blocks(samples: Array, full_scale: int, source_rate: int, rate: int) -> Iterator[Array]:
    seconds = (samples[start : start + source_rate] for start in range(0, len(samples), source_rate))
    blocks = (_mono(second.astype(np.float32) / np.float32(full_scale)) for second in seconds)
    return blocks if source_rate == rate else ffmpeg.resample(blocks, source_rate, rate)


def _array_reader(source: Any, source_rate: int, rate: int, label: str) -> BlockReader:
    """Check an array of samples, and return a function that reads it in blocks at `rate`."""
    if not isinstance(source_rate, int | np.integer) or int(source_rate) not in RATES:
        raise InputError(f"sampling_rate is {source_rate!r}; give a whole number from {RATES[0]:,} to {RATES[-1]:,}")
    samples = _as_channels(source, label)
    if len(samples) > MAX_HOURS * 3600 * int(source_rate):
        raise _too_long(label)
    if source_rate != rate:
        extras.require("speech", "resampling audio")
    return partial(_array_blocks, samples, _full_scale(samples, label), int(source_rate), rate)


class Recording:
    """A recording is audio at a model's rate, which can be read from its start any number of times."""

    def __init__(self, read: BlockReader, rate: int, label: str, any_scale: bool) -> None:
        self._read = read
        self._rate = rate
        self._label = label
        self._any_scale = any_scale
        self.seconds = 0.0
        """Its length, which is known once it has been read to its end."""

    def blocks(self) -> Iterator[Array]:
        """Yield the samples in blocks, and refuse audio that is empty, too long, not finite or of the wrong scale."""
        length = 0
        for block in self._read():
            length += len(block)
            if length > MAX_HOURS * 3600 * self._rate:
                raise _too_long(self._label)
            peak = np.abs(block).max()
            if not np.isfinite(peak):
                raise InputError(f"{self._label} has samples that are NaN or infinite; correct them")
            if peak > MAX_PEAK and not self._any_scale:
                raise InputError(
                    f"{self._label} has floats as large as {peak:,.0f}, and the model takes -1 to 1; divide them by "
                    "their full scale, which is 32768 for 16-bit samples"
                )
            yield block
        if not length:
            raise InputError(f"{self._label} has no samples; give a recording")
        self.seconds = length / self._rate


@contextmanager
def open_audio(
    source: Any, rate: int, source_rate: int | None = None, *, any_scale: bool = False, label: str = "the audio"
) -> Iterator[Recording]:
    """Open audio to be read at `rate`.

    `source` is a path, a file's bytes, an open file, or samples. Those are at `source_rate`, or else at `rate`.
    `any_scale` is for a model that normalises its input, so that floats need not lie between -1 and 1.
    """
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else label
    is_file = isinstance(source, str | os.PathLike | bytes | bytearray) or hasattr(source, "read")
    with ExitStack() as stack:
        if not is_file:
            read = _array_reader(source, rate if source_rate is None else source_rate, rate, label)
        elif source_rate is None:
            extras.require("speech", "reading audio")
            read = partial(_file_blocks, _seekable(source, label, stack), rate, label)
        else:
            raise InputError("sampling_rate goes with an array, since a file says its own; leave it out")
        yield Recording(read, rate, label, any_scale)


def read_audio(source: Any, rate: int, source_rate: int | None = None, *, label: str = "the audio") -> Array:
    """Return all the samples of any source that `open_audio` takes."""
    with open_audio(source, rate, source_rate, label=label) as recording:
        return np.concatenate(list(recording.blocks()))
