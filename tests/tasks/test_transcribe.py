import copy
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import opcarve
from opcarve.errors import InputError
from opcarve.runtime.tasks.transcribe.timestamps import Timestamps
from opcarve.tasks.transcribe.sounds import babble
from tasks import saved_models
from tasks.saved_models import RATE

CTC_WINDOW_FRAMES = 60


def sound(seconds, seed=1):
    """Not what a build is verified on."""
    generator = np.random.default_rng(seed)
    noise = generator.normal(0, 0.02, round(seconds * RATE))
    return (generator.uniform(0.5, 2) * babble(seconds, RATE)[::-1] + noise).astype(np.float32)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    saved = saved_models.whisper(folder / "saved", num_beams=3)
    (folder / "samples").mkdir()
    soundfile.write(folder / "samples/first.flac", sound(0.7, seed=7), RATE)
    result = opcarve.build(saved, task="auto", samples=folder / "samples", out=folder / "out")
    model, processor = transformers.AutoModelForSpeechSeq2Seq, transformers.AutoProcessor
    return result, opcarve.load(folder / "out"), model.from_pretrained(saved), processor.from_pretrained(saved)


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ctc")
    saved = saved_models.wav2vec2(folder / "saved")
    opcarve.build(saved, task="transcribe", max_length=CTC_WINDOW_FRAMES, out=folder / "out")
    return opcarve.load(folder / "out"), transformers.pipeline("automatic-speech-recognition", str(saved))


def test_whisper_gives_the_references_text_at_any_length_and_in_any_language(whisper):
    _, network, model, processor = whisper
    cases = [(sound(seconds, seed), None) for seed, seconds in enumerate((0.01, 0.4, 1, 1.02, 2.3, 4))]
    cases += [(np.zeros(RATE // 2, np.float32), None), (sound(0.4), "de"), (sound(2.3), "French")]
    texts = set()
    for samples, language in cases:
        is_long = len(samples) > RATE
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        tokens = model.generate(features, language=language, num_beams=1, return_timestamps=is_long)[0]
        texts.add(expected := processor.decode(tokens, skip_special_tokens=True))
        assert network.transcribe(samples, language=language) == expected
    assert len(texts) > 5


def test_the_build_counts_the_samples_and_names_a_setting_that_it_does_not_honour(whisper):
    task = whisper[0].verification.task
    assert (task.task, task.samples, task.equal) == ("transcribe", 4, 4)
    assert task.notes == ("num_beams=3 in the generation config is not honoured",)


def test_a_narrow_whisper_is_judged_on_made_up_speech_and_not_calibrated_on_it(tmp_path):
    saved = saved_models.whisper(tmp_path / "saved")
    result = opcarve.build(saved, task="transcribe", precision="int8", out=tmp_path / "out")
    assert {(each.entry, each.samples) for each in result.verification.quality} == {("encode", 1), ("decode", 1)}
    assert result.verification.given_samples == 0
    assert not any(kernel.kind == "convolution_int8" for kernel in result.kernels)


def test_long_audio_reports_its_progress_and_its_text_as_they_come(whisper):
    pieces, shares = [], []
    text = whisper[1].transcribe(
        sound(4), on_text=pieces.append, progress=lambda done, total: shares.append(done / total)
    )
    assert "".join(pieces) == text and len(shares) >= 4 and shares == sorted(shares) and shares[-1] == 1


def test_an_interrupt_other_threads_and_a_copy_leave_the_transcripts_alone(whisper):
    network, sounds = whisper[1], [sound(1.5, seed) for seed in range(6)]
    expected = list(map(network.transcribe, sounds))

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        network.transcribe(sound(3), progress=interrupt)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(network.transcribe, sounds)) == expected
    assert copy.deepcopy(network).transcribe(sounds[0]) == expected[0]


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=8))
def test_timestamps_are_restricted_as_transformers_does(seeds):
    end, first = 5, 10
    config = transformers.GenerationConfig(eos_token_id=end, no_timestamps_token_id=9, max_initial_timestamp_index=3)
    reference, written = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1), []
    for seed in seeds:
        logits = np.random.default_rng(seed).normal(0, 3, 40).astype(np.float32)
        logits[:end] += 4
        expected = reference(torch.tensor([[6, *written]]), torch.tensor(logits)[None])[0].numpy()
        Timestamps(first=first, latest_start=3, frames_per_step=2).restrict(logits, written, end)
        np.testing.assert_array_equal(logits, expected)
        written.append(int(logits.argmax()))


def test_a_window_always_moves_on():
    timestamps = Timestamps(first=10, latest_start=3, frames_per_step=2)
    assert timestamps.settled([10, 1, 14, 14, 2], 100) == ([10, 1], 8)
    assert timestamps.settled([1, 10, 10, 2], 100) == ([1], 100)


@pytest.mark.parametrize("seconds", [0.05, 1.2, 1.21, 2, 3.33])
def test_ctc_gives_the_pipelines_text(ctc, seconds):
    (network, pipeline), window = ctc, CTC_WINDOW_FRAMES * 320 / RATE
    expected = pipeline(sound(seconds), **({"chunk_length_s": window} if seconds > window else {}))["text"]
    assert expected and network.transcribe(sound(seconds)) == expected


def test_the_command_prints_a_line_for_each_file(ctc, cli, tmp_path):
    network, files = ctc[0], [tmp_path / "a.wav", tmp_path / "b ü.wav"]
    for seed, file in enumerate(files):
        soundfile.write(file, sound(2, seed), RATE, "FLOAT")
    expected = [network.transcribe(sound(2, seed)) for seed in (0, 1)]
    arguments = "run", network.folder, "--audio", files[0], "--audio", files[1]
    assert cli(*arguments).stdout.splitlines() == expected
    assert json.loads(cli(*arguments, "--json").stdout)["answers"] == expected
    refused = cli("run", network.folder, "--text", "hello")
    assert refused.returncode == 2 and "can transcribe, which takes no --text" in refused.stderr


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        ([], {}, "has no samples"),
        (np.full(900, np.nan), {}, "NaN or infinite"),
        (np.zeros(900, np.int64), {}, "holds int64"),
        (np.zeros((900, 900)), {}, r"shape \[900, 900\]"),
        (None, {}, "holds object"),
        ("missing.wav", {}, "cannot read missing.wav as audio: No such file"),
        (b"these are words", {}, "cannot read the audio"),
        ("a.wav", {"sampling_rate": 8000}, "a file says its own"),
        (np.zeros(900), {"sampling_rate": 16}, "sampling_rate is 16"),
        (np.zeros(6 * 3600 * 1000 + 1, np.int16), {"sampling_rate": 1000}, "past the limit of 6 hours"),
        (np.zeros(100), {}, "lasts 6.25 ms, and the model needs 45 ms"),
        (np.zeros(900), {"language": "en"}, "cannot be told the language"),
    ],
)
def test_bad_audio_gets_a_message(ctc, audio, options, message):
    with pytest.raises(InputError, match=message):
        ctc[0].transcribe(audio, **options)


def test_a_list_of_other_files_is_not_followed(ctc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", sound(1), RATE)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(InputError, match="cannot read list"):
        ctc[0].transcribe("list.wav")


def test_an_unknown_language_gets_the_known_ones(whisper):
    with pytest.raises(InputError, match="does not know the language 'elvish'; choose from de, en, fr"):
        whisper[1].transcribe(sound(0.5), language="elvish")
