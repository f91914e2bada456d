"""Whisper, by the rules of transformers' `generate`."""

import logging
from collections.abc import Iterator

import numpy as np
import torch

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks import text as text_file
from opcarve.runtime.tasks.transcribe import Transcriber
from opcarve.runtime.tasks.transcribe.whisper import Whisper
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.shared.decoder_entries import encoder_decoder
from opcarve.tasks.shared.generation_config import drop_ignored
from opcarve.tasks.shared.measures import WORD_ERRORS, kl_divergence
from opcarve.tasks.shared.texts import TEXTS
from opcarve.tasks.transcribe import quality, whisper_settings
from opcarve.tasks.transcribe.speech import babble, given_sounds, texts_compared
from opcarve.tasks.transcribe.whisper_reference import Reference, Transcript
from opcarve.tasks.transcribe.whisper_script import ScriptedCheck

log = logging.getLogger(__name__)

_DIVERGENCE_TOKENS = 32


def _divergence(whisper: Whisper, reference: Reference, samples: Array, prompt: list[int], tokens: list[int]) -> float:
    """The mean KL divergence when both decoders are fed the prompt and then the first of these tokens."""
    tokens = tokens[: min(_DIVERGENCE_TOKENS, whisper.decoder.context_length - len(prompt))]
    features = reference.first_window(samples)
    expected = reference.model(features, decoder_input_ids=torch.tensor([prompt + tokens])).logits[0]
    whisper.decoder.encode(features.numpy())
    actual = [whisper.decoder.feed(fed) for fed in (prompt, *([token] for token in tokens))]
    return kl_divergence(np.stack(actual), expected[-len(actual) :].numpy())


def _halfway(transcript: Transcript) -> list[int]:
    """The tokens up to the middle of the first window's text. Logits from inside the prompt are never used."""
    return transcript.prompt + transcript.first_tokens[: len(transcript.first_tokens) // 2]


def prepare(request: Request) -> Recipe:
    checkpoint = request.checkpoint
    if request.max_length is not None:
        raise InputError("Whisper takes audio of any length, in windows of its own size; leave out --max-length")
    extractor = whisper_settings.audit(checkpoint, checkpoint.classes_for("AutoModelForSpeechSeq2Seq")[0])
    rate, window, tokenizer_file = extractor.sampling_rate, extractor.n_samples, checkpoint.tokenizer_file()
    given = given_sounds(request.samples, rate)
    model = checkpoint.model()
    drop_ignored(checkpoint, model.generation_config)
    settings = whisper_settings.read_settings(model, extractor, checkpoint.label)
    reference = Reference(model=model, extractor=extractor, tokenizer=checkpoint.tokenizer)
    scripted = ScriptedCheck(reference)

    speech = babble(min(2.5, window / rate / 2), rate)
    sounds = {"made-up speech": speech}
    if settings["timestamps"]:
        sounds["long made-up speech"] = np.pad(speech, (window - len(speech) // 2, 0))
    sounds |= given
    expected, notes = {}, []
    for label, samples in sounds.items():
        log.info("transcribing %s with transformers", label)
        if transcript := reference.transcribe(samples):
            expected[label] = transcript
        else:
            notes.append(f"transformers never ends on {label}, so that is not compared")
    if not expected:
        raise InputError(f"transformers never ends on made-up speech with {checkpoint.label}; give real --samples")
    by_words = quality.has_words_enough(expected[label].text for label in given if label in expected)
    # On made-up speech Whisper repeats a syllable, where even a sound build strays far. A sentence is a fairer test.
    sentence = checkpoint.tokenizer.encode(f" {TEXTS[4]}", add_special_tokens=False)

    def compare(network: Transcriber) -> Iterator[Comparison]:
        whisper = network.speech_model
        assert isinstance(whisper, Whisper)
        yield from scripted.compare(whisper)
        for label, transcript in expected.items():
            text, figure, weight = network.transcribe(sounds[label]), None, 1
            if request.is_quantised and not by_words:
                tokens = transcript.first_tokens if label in given else sentence
                figure = _divergence(whisper, reference, sounds[label], transcript.prompt, tokens)
            elif request.is_quantised and label in given:
                figure, weight = quality.word_error_rate(text, transcript.text)
            yield from texts_compared(label, text, transcript.text, transcript.has_tie, figure, weight)

    example = reference.features(speech)
    decoding = encoder_decoder(model, example, context=model.config.max_target_positions, precision=request.precision)
    # The entries run in turn, so each call of `decode` reads the audio that was encoded before it.
    labels = [label for label in given or ["made-up speech"] if label in expected]
    halfway = [_halfway(expected[label])[: decoding.settings["chunk"]] for label in labels]
    return Recipe(
        entries=decoding.entries,
        dynamic=decoding.dynamic,
        entry_samples={
            "encode": [{"source": reference.first_window(sounds[label])} for label in labels],
            "decode": [decoding.call(tokens) for tokens in halfway],
        },
        settings={"sampling_rate": rate, "whisper": {**settings, "decoder": decoding.settings}},
        files={text_file.TOKENIZER_FILE: tokenizer_file},
        reference="transformers' generate",
        compare=compare,
        measure=WORD_ERRORS if by_words else quality.TOKEN_DIVERGENCE,
        notes=notes,
    )
