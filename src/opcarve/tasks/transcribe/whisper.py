"""Whisper, by the rules of transformers' `generate`."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from opcarve.capture.huggingface import quiet_transformers
from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks import text as text_file
from opcarve.runtime.tasks.transcribe import Transcriber
from opcarve.runtime.tasks.transcribe.spectrogram import Spectrogram
from opcarve.runtime.tasks.transcribe.timestamps import Timestamps
from opcarve.runtime.tasks.transcribe.whisper import Whisper
from opcarve.tasks.generate.entries import encoder_decoder
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.transcribe.sounds import babble, features_compared, given_sounds, has_tie, texts_compared

log = logging.getLogger(__name__)

_HONOURED = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_decoder_ids"),
    *("is_multilingual", "language", "lang_to_id", "task", "task_to_id", "suppress_tokens", "begin_suppress_tokens"),
    *("no_timestamps_token_id", "return_timestamps", "max_initial_timestamp_index", "max_new_tokens"),
}
_WITHOUT_EFFECT = {
    *("transformers_version", "_from_model_config", "use_cache", "cache_implementation", "alignment_heads"),
    *("prev_sot_token_id", "output_attentions", "output_hidden_states", "return_dict_in_generate"),
}


def _keep_honoured_settings(model: Any) -> list[str]:
    """Leave in the model's generation config what the build reproduces, and name the rest."""
    from transformers import GenerationConfig

    stated, positions = model.generation_config.to_diff_dict(), model.config.max_target_positions
    neutral = {"num_beams": 1, "repetition_penalty": 1, "temperature": 1, "max_length": positions}
    dropped = {
        key: value
        for key, value in sorted(stated.items())
        if key not in _HONOURED | _WITHOUT_EFFECT and value and value != neutral.get(key)
    }
    kept = {key: value for key, value in stated.items() if key in _HONOURED}
    model.generation_config = GenerationConfig(**kept, max_length=positions)
    return [f"{key}={value!r} in the generation config is not honoured" for key, value in dropped.items()]


def _languages(generation: Any) -> dict[str, int]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    if not getattr(generation, "is_multilingual", True):
        return {}
    by_code = {token.strip("<|>"): each for token, each in (getattr(generation, "lang_to_id", None) or {}).items()}
    return by_code | {name: by_code[code] for name, code in TO_LANGUAGE_CODE.items() if code in by_code}


def _prompts(model: Any, languages: dict[str, int]) -> dict[str, Any]:
    """The tokens that open each window, but for the one that asks for no timestamps."""
    generation = model.generation_config
    language, task = getattr(generation, "language", None), getattr(generation, "task", None)
    tasks = getattr(generation, "task_to_id", None)
    after_language = [tasks[task or "transcribe"]] if tasks else []
    rest: list[int | None]
    if language or task:
        rest = [languages[language.lower().strip("<|>")] if language else None, *after_language]
    else:
        forced = getattr(generation, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None)
        rest = [token for _, token in forced or [(1, None)]]
    unwanted = {getattr(generation, "no_timestamps_token_id", -1), -1 if languages else None}
    prompt = [generation.decoder_start_token_id, *(token for token in rest if token not in unwanted)]
    return {"prompt": prompt, "after_language": after_language}


def _spectrogram(extractor: Any) -> Spectrogram:
    filters = []
    for weights in extractor.mel_filters.T:
        first = int((weights != 0).argmax())
        filters.append((first, np.trim_zeros(weights[first:], "b").tolist()))
    return Spectrogram(
        frame_length=extractor.n_fft, hop=extractor.hop_length, window_frames=extractor.nb_max_frames, filters=filters
    )


def _settings(model: Any, extractor: Any) -> dict[str, Any]:
    generation, timestamps = model.generation_config, None
    if (no_timestamps := getattr(generation, "no_timestamps_token_id", None)) is not None:
        timestamps = Timestamps(
            first=no_timestamps + 1,
            latest_start=getattr(generation, "max_initial_timestamp_index", None),
            frames_per_step=extractor.nb_max_frames // model.config.max_source_positions,
        )
    languages, vocabulary = _languages(generation), model.config.vocab_size
    (end_token,) = np.ravel(generation.eos_token_id).tolist()
    return {
        "spectrogram": asdict(_spectrogram(extractor)),
        "timestamps": timestamps and asdict(timestamps),
        "always_timestamps": bool(getattr(generation, "return_timestamps", False)),
        "languages": languages,
        **_prompts(model, languages),
        "end_token": end_token,
        "suppressed": [token for token in generation.suppress_tokens or () if token < vocabulary],
        "suppressed_first": [token for token in generation.begin_suppress_tokens or () if token < vocabulary],
        "max_new_tokens": generation.max_new_tokens or model.config.max_target_positions,
    }


def _features(extractor: Any, samples: Array) -> Tensor:
    whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    features: Tensor = extractor(
        samples, sampling_rate=extractor.sampling_rate, return_tensors="pt", **whole
    ).input_features
    return features


class _StalledError(Exception):
    """transformers hears one window for ever if its last pair of timestamps is at zero."""


def _generate(model: Any, features: Tensor, window_frames: int, language: str | None) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether rounding may have chosen it."""
    from transformers import LogitsProcessorList

    ties, starts = [], set()

    def at_window(progress: Tensor) -> None:
        if (start := int(progress[0, 0])) in starts:
            raise _StalledError
        starts.add(start)

    def watch(_: Tensor, scores: Tensor) -> Tensor:
        ties.append(has_tie(scores))
        return scores

    timed = {"return_timestamps": True} if features.shape[-1] > window_frames else {}
    watchers = {"logits_processor": LogitsProcessorList([watch]), "monitor_progress": at_window}
    tokens = model.generate(features, language=language, **watchers, **timed)
    return tokens[0].tolist(), ties


def prepare(request: Request) -> Recipe:
    checkpoint = request.checkpoint
    if request.max_length is not None:
        raise InputError("Whisper takes audio of any length, in windows of its own size; leave out --max-length")
    extractor, tokenizer_file = checkpoint.load("AutoFeatureExtractor"), checkpoint.tokenizer_file()
    rate, size = extractor.sampling_rate, extractor.nb_max_frames
    given = given_sounds(request.samples, rate)
    model = checkpoint.model()
    notes = _keep_honoured_settings(model)
    if extractor.dither:
        notes.append(f"dither={extractor.dither} in preprocessor_config.json is not honoured")
        extractor.dither = 0.0
    try:
        settings = _settings(model, extractor)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the generation config of {checkpoint.label} is not Whisper's ({error!r}); correct it"
        ) from error
    window_seconds = extractor.n_samples / rate
    speech = babble(min(2.5, window_seconds / 2), rate)
    example = _features(extractor, speech)
    decoding = encoder_decoder(model, example, context=model.config.max_target_positions, precision=request.precision)

    cases: list[tuple[str, Array, str | None]] = [("made-up speech", speech, None)]
    if named := next(reversed(settings["languages"]), None):
        cases.append((f"made-up speech said to be {named}", speech, named))
    if settings["timestamps"]:
        cases.append(("long made-up speech", np.pad(speech, (extractor.n_samples - len(speech) // 2, 0)), None))
    cases += [(label, samples, None) for label, samples in given.items()]

    written = {}
    for label, samples, language in cases:
        log.info("transcribing %s with transformers", label)
        try:
            with quiet_transformers():
                written[label] = _generate(model, _features(extractor, samples), size, language)
        except _StalledError:
            notes.append(f"transformers never ends on {label}, so that is not compared")

    def compare(network: Transcriber) -> Iterator[Comparison]:
        assert isinstance(network.method, Whisper)
        for label, samples, language in cases:
            features = _features(extractor, samples)
            yield features_compared(label, network.method.spectrogram.of(samples), features[0].numpy())
            if label not in written:
                continue
            tokens, ties = written[label]
            expected = checkpoint.tokenizer.decode(tokens, skip_special_tokens=True)
            yield from texts_compared(label, network.transcribe(samples, language=language), expected, ties)

    # The entries run in turn, so each call of `decode` reads the audio that was encoded before it.
    sounds = given or {"made-up speech": speech}
    heard = {label: samples[: extractor.n_samples] for label, samples in sounds.items() if label in written}
    prompt = [token for token in settings["prompt"] if token is not None]
    said = [[*prompt, *written[label][0]][: decoding.settings["chunk"]] for label in heard]
    return Recipe(
        entries=decoding.entries,
        dynamic=decoding.dynamic,
        entry_samples={
            "encode": [{"source": _features(extractor, samples)} for samples in heard.values()],
            "decode": [decoding.call(tokens[: max(1, len(tokens) // 2)]) for tokens in said],
        },
        settings={"sampling_rate": rate, "whisper": {**settings, "decoder": decoding.settings}},
        files={text_file.FILE: tokenizer_file},
        reference="transformers' generate",
        compare=compare,
        notes=notes,
    )
