"""Reading audio: its formats, the ordinary oddities of files and arrays, and windows of a long recording."""

import io
import os
import threading
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
import torch

from opcarve.errors import InputError
from opcarve.runtime.tasks import windows
from opcarve.runtime.tasks.audio import open_audio, read_audio

RATE = 16_000


def tone(rate=RATE, pitch=440, seconds=1):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(rate * seconds) / rate)


def written(samples, rate=RATE, subtype=None, kind="WAV"):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def encoded(kind, codec, *pitches, rate=44_100, layout="mono", default=0, seconds=1):
    """Return a file with a track for each pitch."""
    with av.open(file := io.BytesIO(), "w", format=kind) as container:
        tracks = [container.add_stream(codec, rate=rate, layout=layout) for _ in pitches]
        for number, track in enumerate(tracks):
            track.disposition = av.stream.Disposition(int(number == default))
        for track, pitch in zip(tracks, pitches, strict=True):
            channels = np.tile(tone(rate, pitch, seconds).astype(np.float32), (track.layout.nb_channels, 1))
            frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()


def mp3(pitch, **options):
    return encoded("mp3", "libmp3lame", pitch, **options)


def pitches(data):
    """Return the pitch of each second, which must have the tone's loudness."""
    samples = read_audio(data, RATE)
    seconds = round(len(samples) / RATE)
    assert abs(len(samples) / RATE - seconds) < 0.15
    middles = [part[RATE // 4 :][: RATE // 2] for part in np.array_split(samples, seconds)]
    np.testing.assert_allclose([middle.std() for middle in middles], tone().std(), rtol=0.15)
    return [round(2 * int(np.abs(np.fft.rfft(middle)).argmax()), -1) for middle in middles]


def noise(count):
    return np.random.default_rng(0).bytes(count)


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels", "error"),
    [
        ("WAV", "PCM_16", 16_000, 1, 1e-4),
        ("WAV", "PCM_24", 44_100, 2, 1e-3),
        ("WAV", "PCM_32", 16_000, 1, 1e-4),
        ("WAV", "PCM_U8", 8_000, 1, 2e-2),
        ("WAV", "DOUBLE", 96_000, 6, 1e-3),
        ("AIFF", "PCM_16", 22_050, 2, 1e-3),
        ("FLAC", "PCM_16", 48_000, 2, 1e-3),
        ("OGG", "VORBIS", 44_100, 2, 5e-2),
        ("MP3", "MPEG_LAYER_III", 44_100, 1, 5e-2),
    ],
)
def test_every_usual_format_rate_and_count_of_channels_gives_the_same_samples(kind, subtype, rate, channels, error):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    samples = read_audio(written(tone(rate, seconds=2)[:, None] * gains, rate, subtype, kind), RATE)
    assert abs(len(samples) - 2 * RATE) < RATE / 50
    np.testing.assert_allclose(samples[500:31_000], tone(seconds=2)[500:31_000], atol=error)


def test_arrays_are_scaled_mixed_and_resampled():
    wave = tone(8000, seconds=2)
    stereo, integers = np.stack([0.5 * wave, 1.5 * wave]), (wave * 32768).astype(np.int16)
    in_int32 = integers.astype(np.int32), integers.astype(np.int32) << 16, (wave * 2**31).astype(np.int32)
    for array in (stereo, stereo.T, integers, integers.astype(">i2"), *in_int32, torch.tensor(wave), list(wave)):
        np.testing.assert_allclose(read_audio(array, RATE, 8000)[500:-500], tone(seconds=2)[500:-500], atol=1e-3)


def test_joined_padded_and_damaged_files_give_all_their_sound():
    low, high, aac = mp3(440), mp3(880), encoded("adts", "aac", 440)
    cover = b"ID3\3\0\0\0\x08\0\0" + noise(8 << 14)
    for data, expected in (
        (low + high, [440, 880]),
        (low + cover + high, [440, 880]),
        (low + bytes(100_000) + high, [440, 880]),
        (bytes(3000) + low + bytes(3000), [440]),
        (low + b"\xff" * 100_000, [440]),
        (low[:1000] + noise(300) + low[1300:], [440]),
        (low + mp3(880, rate=22_050, layout="stereo") + mp3(660, rate=48_000), [440, 880, 660]),
        (aac + encoded("adts", "aac", 880, rate=24_000, layout="stereo"), [440, 880]),
        (encoded("mpegts", "mp2", 440) + bytes(3000), [440]),
    ):
        assert pitches(data) == expected


def test_a_file_that_would_lose_much_of_its_sound_is_refused():
    long, wav, m4a = mp3(440, seconds=8), written(tone()), encoded("ipod", "aac", 440)
    vorbis = [written(tone(rate), rate, kind="OGG") for rate in (44_100, 22_050)]
    for data, message in (
        (long[:8000] + noise(40_000) + long[48_000:], r"is damaged, and about \d s of it cannot be decoded"),
        (wav + wav, "give the parts one by one"),
        (m4a + m4a, "give the parts one by one"),
        (b"".join(vorbis), "give the parts one by one"),
    ):
        with pytest.raises(InputError, match=message):
            read_audio(data, RATE)


@pytest.mark.parametrize(("default", "pitch"), [(1, 880), (0, 440), (None, 440)])
def test_the_default_track_is_taken(default, pitch):
    assert pitches(encoded("matroska", "flac", 440, 880, default=default)) == [pitch]


def test_channels_of_opposite_polarity_do_not_cancel():
    wave = tone(seconds=2)
    in_part = np.concatenate([wave[:RATE], -wave[RATE:]])
    for channels in ([wave, -wave], [wave, -0.8 * wave], [wave, in_part], [0 * wave, wave, -wave]):
        for source in (np.stack(channels), written(np.stack(channels, 1))):
            np.testing.assert_allclose(read_audio(source, RATE), wave, atol=1e-4)
    np.testing.assert_allclose(read_audio(np.stack([wave, 0 * wave]), RATE), wave / 2, atol=1e-6)


def test_samples_of_an_unclear_scale_are_refused():
    for source, message in (
        (tone() * 32768, "floats as large as 16,384.*32768 for 16-bit"),
        (written(tone() * 32768, subtype="FLOAT"), "floats as large as 16,384"),
        ((tone() * 2**23).astype(np.int32), "may be 24-bit samples"),
        (written((tone() * 2**15).astype(np.int32), subtype="PCM_32"), "uses only the lowest 16"),
    ):
        with pytest.raises(InputError, match=message):
            read_audio(source, RATE)
    np.testing.assert_allclose(read_audio(3 * tone(), RATE), 3 * tone(), atol=1e-6)


def test_open_files_and_pipes_are_read_as_paths_are(tmp_path):
    (path := tmp_path / "tone.wav").write_bytes(data := written(tone()))
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True).start()
    with path.open("rb") as buffered, path.open("rb", buffering=0) as raw, path.open() as text:
        for source in (buffered, raw, io.BytesIO(data), bytearray(data), pipe):
            with open_audio(source, RATE) as recording:
                for _ in range(2):
                    np.testing.assert_array_equal(np.concatenate(list(recording.blocks())), read_audio(path, RATE))
        assert not buffered.closed
        with pytest.raises(InputError, match="open it with 'rb'"):
            read_audio(text, RATE)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_a_cut_file_gives_its_start_or_a_message(kind):
    data = written(tone(), kind=kind)
    whole = read_audio(data, RATE)
    for length in (0, 3, 20, 44, 100, len(data) // 2, len(data) - 1):
        try:
            samples = read_audio(data[:length], RATE)
        except InputError as error:
            assert "cannot read the audio as audio" in str(error) or "no samples" in str(error)
        else:
            sure = max(len(samples) - 1200, 0)  # The last frame may be damaged.
            np.testing.assert_allclose(samples[:sure], whole[:sure], atol=1e-6)


def test_a_long_signal_is_read_again_rather_than_kept(monkeypatch):
    monkeypatch.setattr(windows, "MAX_KEPT_BYTES", 100_000)
    lengths = [500, 500, 500, 20]

    def read():
        return (np.arange(1000.0) + 1000 * block for block in range(lengths.pop(0)))

    tracemalloc.start()
    signal = windows.Signal(read)
    for start in range(0, signal.length, 1700):
        np.testing.assert_array_equal(signal.take(start, start + 2500), np.arange(start, min(start + 2500, 500_000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (signal.length, signal.peak) == (500_000, 499_999) and peak < 1_000_000  # The whole is 4 MB.
    with pytest.raises(InputError, match="became shorter while it was read"):
        windows.Signal(read).take(19_000, 21_000)
