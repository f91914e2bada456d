"""Builds of Whisper and of a CTC model, against transformers' `generate` and its pipeline."""

import copy
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
import transformers

import opcarve
from opcarve.errors import InputError
from opcarve.runtime.tasks import windows
from opcarve.runtime.tasks.transcribe import ctc as ctc_module
from opcarve.runtime.tasks.transcribe import spectrogram
from opcarve.runtime.tasks.transcribe.timestamps import Timestamps
from opcarve.tasks.recipe import Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.transcribe import quality
from opcarve.tasks.transcribe.recipe import prepare
from opcarve.tasks.transcribe.speech import synthetic_speech
from tasks import saved_models
from tasks.corpora import corpus_rows
from tasks.damage import plant_damage
from tasks.interrupting import COUNTS, survives_interrupts
from tasks.recipes import edit_json, first_difference, recipe_of
from tasks.saved_models import RATE
from tasks.sessions import take_turns

CTC_WINDOW_FRAMES = 60


def sound(seconds, seed=1):
    """Return audio that is not what a build is verified on."""
    generator = np.random.default_rng(seed)
    noise = generator.normal(0, 0.02, round(seconds * RATE))
    return (generator.uniform(0.5, 2) * synthetic_speech(seconds, RATE)[::-1] + noise).astype(np.float32)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    saved = saved_models.whisper(folder / "saved", num_beams=3)
    (folder / "samples").mkdir()
    soundfile.write(folder / "samples/first.flac", sound(0.7, seed=7), RATE)
    result = opcarve.build(saved, task="auto", samples=folder / "samples", ignore=["num_beams"], out=folder / "out")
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


def test_the_build_counts_the_samples_and_says_what_it_ignored(whisper):
    task = whisper[0].verification.task
    assert (task.task, task.samples, task.equal, task.notes) == ("transcribe", 3, 3, ())
    assert (task.reference, task.ignored) == ("transformers' generate without num_beams", ("num_beams",))


@pytest.mark.sweep
def test_a_quantised_whisper_is_measured_on_synthetic_speech_and_not_calibrated_on_it(tmp_path):
    saved = saved_models.whisper(tmp_path / "saved")
    result = opcarve.build(saved, task="transcribe", precision="int8", out=tmp_path / "out")
    assert {(output.entry, output.samples) for output in result.verification.quality} == {("encode", 1), ("decode", 1)}
    assert result.verification.given_samples == 0 and 0 < result.verification.task.quality.figure < 0.1
    assert not any(kernel.kind == "convolution_int8" for kernel in result.kernels)


@pytest.mark.sweep
@pytest.mark.parametrize("save", [saved_models.whisper, saved_models.wav2vec2])
def test_a_damaged_quantised_build_is_refused_at_the_default_bound(tmp_path, monkeypatch, save):
    saved = save(tmp_path / "saved")
    options = {"max_length": CTC_WINDOW_FRAMES} if save is saved_models.wav2vec2 else {}
    plant_damage(monkeypatch, 0.5)
    with pytest.raises(opcarve.VerificationError, match="mean KL divergence is"):
        opcarve.build(saved, task="transcribe", precision="int8", out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_samples_with_enough_words_are_measured_by_word_errors(ctc, monkeypatch):
    monkeypatch.setattr(quality, "MIN_WORDS", 2)
    network = copy.deepcopy(ctc[0])
    checkpoint, samples = Checkpoint(ctc[1].model.name_or_path), {"mine": sound(3)}
    request = Request(
        checkpoint=checkpoint, samples=samples, max_length=CTC_WINDOW_FRAMES, precision="int8", is_quantised=True
    )
    with torch.no_grad():
        recipe = prepare(request)
        assert recipe.measure is quality.WORD_ERRORS
        assert [result.figure for result in recipe.compare(network) if result.figure is not None] == [0]
        monkeypatch.setattr(network, "transcribe", lambda _: "")
        assert [result.figure for result in recipe.compare(network) if result.figure is not None] == [1]


def reconfigured(network, recipe):
    """Return the network that this recipe would build, given one that has the same weights."""
    changed = copy.deepcopy(network)
    changed.settings = json.loads(json.dumps(recipe.settings))
    changed.set_up()
    return changed


@pytest.mark.parametrize(
    "stated",
    [
        {"language": "german", "task": "translate", "max_new_tokens": 5, "return_timestamps": True},
        {"language": "<|fr|>", "max_length": 4, "max_initial_timestamp_index": None, "return_dict_in_generate": True},
        {"forced_decoder_ids": [[1, 30], [2, 32], [3, 35]], "max_length": None, "begin_suppress_tokens": None},
        {"is_multilingual": False, "task": "translate", "do_sample": True, "temperature": 5.0, "use_cache": False},
        {"_from_model_config": True},
    ],
)
def test_whispers_settings_are_honoured(whisper, tmp_path, stated):
    recipe = recipe_of(saved_models.whisper(tmp_path, **stated), "transcribe")
    assert first_difference(recipe, reconfigured(whisper[1], recipe)) is None
    assert first_difference(recipe, whisper[1]), "the settings made no difference"


def test_a_ctc_models_settings_are_honoured(ctc, tmp_path):
    saved = saved_models.wav2vec2(tmp_path)
    edit_json(saved / "preprocessor_config.json", do_normalize=False, padding_side="left", return_attention_mask=True)
    decoding = {"do_lower_case": True, "clean_up_tokenization_spaces": True, "word_delimiter_token": "E"}
    edit_json(saved / "tokenizer_config.json", **decoding)
    recipe = recipe_of(saved, "transcribe", max_length=CTC_WINDOW_FRAMES - 3)
    network, pieces = reconfigured(ctc[0], recipe), []
    assert first_difference(recipe, network) is None and first_difference(recipe, ctc[0])
    frames = iter(np.random.default_rng(0).choice([0, 5, 10, 10, 24], (50, CTC_WINDOW_FRAMES)))  # Blank, ', E and S.
    network.speech_model.entry = lambda _: np.eye(32)[next(frames)][None]
    assert network.transcribe(sound(20), on_text=pieces.append) == "".join(pieces)


@pytest.fixture(scope="module")
def recipes(whisper, ctc):
    return {
        "whisper": recipe_of(whisper[2].name_or_path, "transcribe", ignore=["num_beams"]),
        "ctc": recipe_of(ctc[1].model.name_or_path, "transcribe", max_length=CTC_WINDOW_FRAMES),
    }


def late_by_one(complete_segments):
    def late(*arguments):
        tokens, frames = complete_segments(*arguments)
        return tokens, frames + 1

    return late


@pytest.mark.parametrize(
    ("kind", "owner", "name", "fault", "message"),
    [
        ("whisper", spectrogram, "DYNAMIC_RANGE", lambda _: 7.9, "spectrogram of step"),
        ("whisper", np, "hanning", lambda _: np.hamming, "spectrogram of step"),
        ("whisper", Timestamps, "complete_segments", late_by_one, "step"),
        ("whisper", Timestamps, "filter_logits", lambda _: lambda *_: None, "rules out other tokens"),
        ("whisper", None, "_suppressed", lambda tokens: tokens[1:], "rules out other tokens"),
        ("whisper", None, "_suppressed_first", lambda tokens: tokens[:0], "rules out other tokens"),
        ("whisper", None, "_after_language", lambda tokens: [tokens[0] - 1], "feeds the tokens"),
        ("whisper", None, "_max_new_tokens", lambda _: 15, "decoding takes"),
        ("ctc", None, "normalizes", lambda _: False, "input differs"),
        ("ctc", ctc_module, "STRIDE_DIVISOR", lambda _: 5, "input differs"),
        ("ctc", ctc_module, "groupby", lambda _: lambda items: ((item, None) for item in items), "transcript differs"),
        (
            "ctc",
            None,
            "_token_texts",
            lambda pieces: [piece.replace(" ", "") for piece in pieces],
            "transcript differs",
        ),
    ],
)
def test_a_planted_fault_is_caught_at_any_precision(
    whisper, ctc, recipes, monkeypatch, kind, owner, name, fault, message
):
    network = whisper[1] if kind == "whisper" else ctc[0]
    owner = owner or network.speech_model
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with torch.no_grad():
        caught = next(result for result in recipes[kind].compare(network) if result.difference and result.exact)
    assert message in caught.difference


def test_a_recording_that_is_too_long_to_keep_gives_the_same_text(whisper, ctc, monkeypatch, tmp_path):
    soundfile.write(file := tmp_path / "long.flac", sound(11), RATE)
    networks = whisper[1], ctc[0]
    expected = [network.transcribe(file) for network in networks]
    monkeypatch.setattr(windows, "MAX_KEPT_BYTES", 1000)
    assert [network.transcribe(file) for network in networks] == expected


@pytest.mark.sweep
def test_an_hour_takes_the_memory_of_six_minutes(whisper, ctc, tmp_path):
    script = (
        "import opcarve, sys; opcarve.load(sys.argv[1]).transcribe(sys.argv[2]); "
        "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    )
    files, minute = [tmp_path / "6.flac", tmp_path / "60.flac"], sound(60)
    for file in files:
        soundfile.write(file, np.tile(minute, int(file.stem)), RATE)
    for network in (whisper[1], ctc[0]):
        short, long = (int(subprocess.check_output([sys.executable, "-c", script, network.folder, f])) for f in files)
        assert long - short < 50_000  # In kB.


def test_floats_of_any_scale_suit_only_a_model_that_normalises(whisper, ctc):
    assert ctc[0].transcribe(sound(1) * 32768) == ctc[0].transcribe(sound(1))
    with pytest.raises(InputError, match="divide them by their full scale"):
        whisper[1].transcribe(sound(1) * 32768)


def test_logits_that_are_nan_give_no_words(ctc, monkeypatch):
    monkeypatch.setattr(ctc[0].speech_model, "entry", lambda _: np.full((1, 4, 32), np.nan))
    with pytest.raises(opcarve.OpcarveError, match="logits are NaN"):
        ctc[0].transcribe(sound(0.1))


def test_long_audio_reports_its_progress_and_its_text_as_they_come(whisper):
    pieces, shares = [], []
    text = whisper[1].transcribe(
        sound(4), on_text=pieces.append, progress=lambda done, total: shares.append(done / total)
    )
    assert "".join(pieces) == text and len(shares) >= 4 and shares == sorted(shares) and shares[-1] == 1


@pytest.mark.parametrize("count", COUNTS)
def test_interrupts_and_other_threads_leave_the_transcripts_alone(whisper, ctc, count):
    soundfile.write(file := io.BytesIO(), sound(1.3), RATE, format="FLAC")
    for network in (whisper[1], ctc[0]):
        survives_interrupts(network.transcribe, [sound(0.1), sound(1.5), file.getvalue()], count)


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


def test_bench_counts_seconds_of_audio_and_gets_the_references_text(ctc):
    folder = ctc[0].folder
    workload, turn, difference = take_turns("transcribe", folder.parent / "saved", folder, {"mine": sound(0.5)})
    assert (workload.amount, workload.unit, difference) == (0.5, "seconds of audio", 0) and turn.answers[0]


def test_a_folder_of_recordings_is_a_corpus_whose_files_must_not_change_under_a_job(whisper, tmp_path):
    _, network, *_ = whisper
    (calls := tmp_path / "calls").mkdir()
    for name, seed in (("a.wav", 1), ("c.flac", 2)):
        soundfile.write(calls / name, sound(0.8, seed), RATE)
    (calls / "b.mp3").write_bytes(b"no sound")
    first, damaged, last = corpus_rows(network, calls, tmp_path, language="de")
    for row in (first, last):
        assert row["transcript"] == network.transcribe(calls / row["file"], language="de")
    assert damaged["transcript"] is None and "as audio" in damaged["error"]
    with pytest.raises(InputError, match="does not know the language"):
        corpus_rows(network, calls, tmp_path, language="Elvish")

    with pytest.raises(ZeroDivisionError):
        corpus_rows(network, calls, tmp_path, progress=lambda *_: 1 / 0)
    soundfile.write(calls / "a.wav", sound(0.5), RATE)
    (tmp_path / "answers.parquet").unlink()
    with pytest.raises(InputError, match="another input"):
        opcarve.run_corpus(network.folder, calls, tmp_path / "answers.parquet")
