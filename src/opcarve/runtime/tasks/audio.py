"""A file or an array to the samples that a model of speech takes: one channel of float32, at the model's rate."""

import io
import os
from collections.abc import Iterable
from itertools import chain
from typing import IO, Any

import numpy as np

from opcarve import extras
from opcarve.errors import InputError, first_line
from opcarve.files import user_path
from opcarve.runtime.arrays import Array

MAX_HOURS = 6
MAX_CHANNELS = 8
RATES = range(1000, 768_001)


def _check_length(samples: int, rate: int, label: str) -> None:
    if samples > MAX_HOURS * 3600 * rate:
        raise InputError(f"{label} is past the limit of {MAX_HOURS} hours; split it")


def _resampled(frames: Iterable[Any], rate: int, label: str) -> Array:
    """The mean of the channels. FFmpeg's own mix would be louder than either."""
    import av

    resampler, parts, count = av.AudioResampler(format="flt", rate=rate), [np.empty(0, np.float32)], 0
    for frame in chain(frames, [None]):  # None asks for what the resampler still holds.
        for each in resampler.resample(frame):
            parts.append(each.to_ndarray().reshape(each.samples, -1).mean(axis=1))
            _check_length(count := count + each.samples, rate, label)
    return np.concatenate(parts)


def _decoded(stream: IO[bytes], rate: int, label: str) -> Array:
    import av

    # Some formats are lists of other files or addresses, which must not be opened.
    with av.open(stream, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise InputError(f"{label} has no sound track; give a recording")
        return _resampled(container.decode(audio=0), rate, label)


def _from_file(source: str | os.PathLike[str] | bytes, rate: int, label: str) -> Array:
    extras.require("speech", "reading audio")
    import av

    try:
        with io.BytesIO(source) if isinstance(source, bytes) else user_path(source).open("rb") as stream:
            return _decoded(stream, rate, label)
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {label} as audio: {cause}; give a whole WAV, FLAC, MP3 or the like") from error


def _one_channel(source: Any, label: str) -> Array:
    try:
        samples = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} is no array of samples ({first_line(error)}); give a path or an array") from error
    if samples.dtype.kind != "f" and samples.dtype not in (np.int16, np.int32):
        raise InputError(f"{label} holds {samples.dtype.name}; give one path, or floats from -1 to 1, int16 or int32")
    if samples.ndim != 1 and (samples.ndim != 2 or not 1 <= min(samples.shape) <= MAX_CHANNELS):
        raise InputError(f"{label} has shape {list(samples.shape)}; give [samples] or [samples, channels]")
    full_scale = 1 if samples.dtype.kind == "f" else -float(np.iinfo(samples.dtype).min)
    floats = samples.astype(np.float32) / np.float32(full_scale)
    return np.asarray(floats if floats.ndim == 1 else floats.mean(axis=int(np.argmin(floats.shape))))


def _from_array(source: Any, own_rate: int, rate: int, label: str) -> Array:
    if not isinstance(own_rate, int | np.integer) or int(own_rate) not in RATES:
        raise InputError(f"sampling_rate is {own_rate!r}; give a whole number from {RATES[0]:,} to {RATES[-1]:,}")
    samples = _one_channel(source, label)
    _check_length(len(samples), own_rate, label)
    if own_rate == rate or not len(samples):
        return samples
    extras.require("speech", "resampling audio")
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = int(own_rate)
    return _resampled([frame], rate, label)


def read_audio(source: Any, rate: int, own_rate: int | None = None) -> Array:
    """`source` is a path, a file's bytes, or samples. Those are at `own_rate`, or else at the model's `rate`."""
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "the audio"
    if not isinstance(source, str | os.PathLike | bytes):
        samples = _from_array(source, rate if own_rate is None else own_rate, rate, label)
    elif own_rate is None:
        samples = _from_file(source, rate, label)
    else:
        raise InputError("sampling_rate goes with an array, since a file says its own; leave it out")
    if not len(samples):
        raise InputError(f"{label} has no samples; give a recording")
    if not np.isfinite(samples).all():
        raise InputError(f"{label} has samples that are NaN or infinite; correct them")
    return samples
