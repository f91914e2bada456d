"""The recipe of Whisper, whose reference is transformers' `generate`."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.engine.options import DEFAULTS
from opcarve.runtime.tasks.text import TOKENIZER_FILE
from opcarve.runtime.tasks.transcribe import Transcriber
from opcarve.runtime.tasks.transcribe.whisper import Whisper
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.shared.engine.c_api import Rules, engine_c_api
from opcarve.tasks.shared.engine.entries import Source, decoder_entries
from opcarve.tasks.shared.engine.samples import entry_samples
from opcarve.tasks.shared.generation_config import drop_ignored
from opcarve.tasks.shared.measures import kl_divergence
from opcarve.tasks.shared.texts import LONG_SENTENCE
from opcarve.tasks.transcribe import quality, whisper_settings
from opcarve.tasks.transcribe.speech import SYNTHETIC_SPEECH, compare_transcripts, read_recordings, synthetic_speech
from opcarve.tasks.transcribe.whisper_reference import Reference, Transcript
from opcarve.tasks.transcribe.whisper_script import ScriptedCheck

log = logging.getLogger(__name__)

LOADER = "AutoModelForSpeechSeq2Seq"
_DIVERGENCE_TOKENS = 32


def _divergence(whisper: Whisper, reference: Reference, samples: Array, prompt: list[int], tokens: list[int]) -> float:
    """Return the mean KL divergence when both decoders are fed the prompt, and then the first of these tokens."""
    tokens = tokens[: min(_DIVERGENCE_TOKENS, whisper.context_length - len(prompt))]
    features = reference.first_window(samples)
    expected = reference.model(features, decoder_input_ids=torch.tensor([prompt + tokens])).logits[0]
    actual = [whisper.next_logits(features.numpy(), prompt, tokens[:count]) for count in range(len(tokens) + 1)]
    return kl_divergence(np.stack(actual), expected[-len(actual) :].numpy())


def _halfway_tokens(transcript: Transcript) -> list[int]:
    """Return the tokens up to the middle of the first window's text. Logits from inside the prompt are never used."""
    return transcript.prompt + transcript.first_tokens[: len(transcript.first_tokens) // 2]


def _synthetic_recordings(rate: int, window: int, has_timestamps: bool) -> dict[str, Array]:
    """Return a short recording, and for a model that takes long audio, one that straddles the first window's end."""
    speech = synthetic_speech(min(2.5, window / rate / 2), rate)
    recordings = {SYNTHETIC_SPEECH: speech}
    if has_timestamps:
        recordings[f"long {SYNTHETIC_SPEECH}"] = np.pad(speech, (window - len(speech) // 2, 0))
    return recordings


def _reference_transcripts(reference: Reference, recordings: Mapping[str, Array]) -> dict[str, Transcript]:
    """Return the reference's transcript of each recording on which it comes to an end."""
    transcripts = {}
    for label, samples in recordings.items():
        log.info("transcribing %s with transformers", label)
        if transcript := reference.transcribe(samples):
            transcripts[label] = transcript
    return transcripts


def prepare(request: Request) -> Recipe:
    """Return the recipe of a Whisper model."""
    checkpoint = request.checkpoint
    if request.max_length is not None:
        raise InputError("Whisper takes audio of any length, in windows of its own size; leave out --max-length")
    extractor = whisper_settings.audit(checkpoint, checkpoint.classes_for(LOADER)[0])
    rate = extractor.sampling_rate
    tokenizer_file = checkpoint.tokenizer_file()
    user_recordings = read_recordings(request.samples, rate)
    model = checkpoint.load_model()
    drop_ignored(checkpoint, model.generation_config)
    settings = whisper_settings.read_settings(model, extractor, checkpoint.label)
    reference = Reference(model=model, extractor=extractor, tokenizer=checkpoint.tokenizer)
    scripted = ScriptedCheck(reference)

    recordings = _synthetic_recordings(rate, extractor.n_samples, bool(settings["timestamps"])) | user_recordings
    expected = _reference_transcripts(reference, recordings)
    if not expected:
        raise InputError(f"transformers never ends on {SYNTHETIC_SPEECH} with {checkpoint.label}; give real --samples")
    endless = [label for label in recordings if label not in expected]
    counts_words = quality.has_enough_words([expected[label].text for label in user_recordings if label in expected])
    # On synthetic speech Whisper repeats a syllable, where even a sound build strays far. A sentence is a fairer test.
    sentence = checkpoint.tokenizer.encode(f" {LONG_SENTENCE}", add_special_tokens=False)

    def compare(network: Transcriber) -> Iterator[Comparison]:
        whisper = network.speech_model
        assert isinstance(whisper, Whisper)
        yield from scripted.compare(whisper)
        for label, transcript in expected.items():
            text = network.transcribe(recordings[label])
            figure, weight = None, 1
            if request.is_quantised and not counts_words:
                tokens = transcript.first_tokens if label in user_recordings else sentence
                figure = _divergence(whisper, reference, recordings[label], transcript.prompt, tokens)
            elif request.is_quantised and label in user_recordings:
                figure, weight = quality.weighted_word_errors(text, transcript.text)
            yield from compare_transcripts(label, text, transcript.text, transcript.has_tie, figure, weight)

    example = reference.features(recordings[SYNTHETIC_SPEECH])
    context_length = model.config.max_target_positions
    decoder = decoder_entries(
        model, Source(example=example), context_length=context_length, precision=request.precision
    )
    entries = decoder.examples()
    sample_labels = [label for label in user_recordings or [SYNTHETIC_SPEECH] if label in expected]
    sample_tokens = [_halfway_tokens(expected[label]) for label in sample_labels]
    sample_features = [reference.first_window(recordings[label]) for label in sample_labels]
    rules = Rules(suppressed=settings["suppressed"], suppressed_first=settings["suppressed_first"])
    return Recipe(
        entries=entries,
        dynamic=decoder.dynamic(entries),
        entry_samples=entry_samples(decoder, sample_tokens, sample_features),
        c_api=engine_c_api(decoder, entries, DEFAULTS | {"eos_token_id": [settings["end_token"]]}, rules),
        settings={"sampling_rate": rate, "whisper": {**settings, "decoder": decoder.settings}},
        files={TOKENIZER_FILE: tokenizer_file},
        reference="transformers' generate",
        compare=compare,
        measure=quality.WORD_ERRORS if counts_words else quality.TOKEN_DIVERGENCE,
        notes=[f"transformers never ends on {label}, so that is not compared" for label in endless],
    )
