"""Decoding and resampling audio with FFmpeg, through PyAV."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import IO, Any

import numpy as np

from ...errors import InputError, first_line
from ..arrays import Array

MAX_LOST_SECONDS = 2
"""Damaged frames are skipped, as a player skips them, unless together they held more than this."""
MAX_OVERSHOOT = 2
"""A lossy codec overshoots 1 by less. A damaged frame can decode to far more, which would drown all the rest."""

_TAG_OR_PADDING = re.compile(rb"ID3|APETAGEX|\A\0*\Z")
_WAV_OR_MP4_HEADER = re.compile(rb"RIFF....WAVE|\0\0\0.ftyp(?:M4A |mp42|isom)", re.DOTALL)
_TRAILER_BYTES = 4 << 20
"""How far past a file's last packet, through its index and tags, the start of another file is looked for."""


def unreadable(label: str, error: Exception) -> InputError:
    """Return the error for a file that cannot be read as audio."""
    cause = getattr(error, "strerror", None) or first_line(error)
    return InputError(f"cannot read {label} as audio: {cause}; give a whole WAV, FLAC, MP3 or the like")


def _default_track(container: Any, label: str) -> Any:
    from av.stream import Disposition

    if not (tracks := container.streams.audio):
        raise InputError(f"{label} has no sound track; give a recording")
    return next((track for track in tracks if track.disposition & Disposition.default), tracks[0])


def _packets(container: Any, track: Any, stream: IO[bytes], label: str) -> Iterator[Any]:
    """Yield the track's packets. A joined file that FFmpeg cannot follow is refused, rather than read in part."""
    import av

    joined = InputError(f"{label} is joined from files that FFmpeg cannot read as one; give the parts one by one")
    end = 0
    try:
        for packet in container.demux(track):
            end = max(end, (packet.pos or 0) + packet.size)
            yield packet
    except BlockingIOError:  # MPEG-TS asks for more data when padding follows its last packet.
        return
    except av.error.PatchWelcomeError as error:  # The parts of an Ogg file differ in their format.
        raise joined from error
    if end and container.format.name.startswith(("wav", "mov")):
        stream.seek(end)
        if _WAV_OR_MP4_HEADER.search(stream.read(_TRAILER_BYTES)):
            raise joined


def _frames(packets: Iterable[Any], label: str) -> Iterator[Any]:
    """Yield the frames that decode, and refuse a file that has lost too many.

    Tags and padding, which stand where files were joined, do not count as damage.
    """
    import av

    seconds = 0.0
    good_bytes = lost_bytes = 0
    skipped_sizes: list[int] = []
    is_damage = False
    for packet in packets:
        try:
            frames = packet.decode()
        except av.FFmpegError:
            if not skipped_sizes:
                is_damage = not _TAG_OR_PADDING.search(bytes(packet))
            skipped_sizes.append(packet.size)
            continue
        if not frames:
            continue
        # Only what lies between two good frames counts, since anything may trail a file.
        if is_damage and good_bytes:
            lost_bytes += sum(skipped_sizes)
        skipped_sizes.clear()
        good_bytes += packet.size
        seconds += sum(frame.samples / frame.sample_rate for frame in frames)
        yield from frames
    if lost_bytes * seconds > MAX_LOST_SECONDS * good_bytes:
        raise InputError(
            f"{label} is damaged, and about {lost_bytes * seconds / good_bytes:.0f} s of it cannot be decoded; give a "
            "whole copy, or save what is left with `ffmpeg -i FILE rest.wav`"
        )


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[Array]:
    """Yield blocks of a second at `rate`, as float32 [samples, channels].

    The channels stay apart, because FFmpeg's own mix would be louder than any one of them.
    """
    import av

    for _, same_format in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler(format="flt", rate=rate, frame_size=rate)
        for frame in chain(same_format, [None]):  # None asks for what the resampler still holds.
            for block in resampler.resample(frame):
                yield block.to_ndarray().reshape(block.samples, -1)


def decode(stream: IO[bytes], rate: int, label: str) -> Iterator[Array]:
    """Yield the default sound track at `rate`, in blocks of [samples, channels]. The number of channels may change."""
    import av

    try:
        # Some formats are lists of other files or addresses, which must not be opened.
        with av.open(stream, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container:
            track = _default_track(container, label)
            if track.codec_context is None:
                raise InputError(f"FFmpeg has no decoder for the sound track of {label}; convert it to WAV or FLAC")
            codec = track.codec_context.name
            peak = 0.0
            packets = _packets(container, track, stream, label)
            for block in _resampled(_frames(packets, label), rate):
                peak = max(peak, np.abs(block).max())
                yield block if codec.startswith("pcm_") else np.nan_to_num(block).clip(-MAX_OVERSHOOT, MAX_OVERSHOOT)
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise unreadable(label, error) from error
    if codec.startswith("pcm_s32") and 0 < peak < 2**-15:
        raise InputError(f"{label} has 32 bits a sample and uses only the lowest 16, so it is silent; save it as int16")


def resample(blocks: Iterable[Array], source_rate: int, rate: int) -> Iterator[Array]:
    """Resample blocks of one channel of float32 from `source_rate` to `rate`."""
    import av

    def frames() -> Iterator[Any]:
        for block in blocks:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block)[None], format="flt", layout="mono")
            frame.sample_rate = source_rate
            yield frame

    return (block[:, 0] for block in _resampled(frames(), rate))
