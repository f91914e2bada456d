"""The recipe of a language model: its entries, its settings, its C, and what it is verified on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError
from opcarve.native.extension import ExtraCApi
from opcarve.reference.raw_samples import RawSamples, as_texts
from opcarve.runtime.tasks.generate import Generator
from opcarve.runtime.tasks.generate.conversation import ChatTokenizer
from opcarve.runtime.tasks.text import TOKENIZER_FILE
from opcarve.tasks.generate import comparisons
from opcarve.tasks.generate.chat import REPLIED_TO, Conversation, read_chat
from opcarve.tasks.generate.config import HONOURED, GenerationSettings, read_generation_settings
from opcarve.tasks.generate.context_length import audit_context_length, choose_context_length
from opcarve.tasks.generate.reference import Reference
from opcarve.tasks.recipe import Comparison, Fit, Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.decoder_entries import DecoderEntries, decoder_only, encoder_decoder
from opcarve.tasks.shared.generation_config import audit_generation_config, drop_ignored
from opcarve.tasks.shared.measures import KL_DIVERGENCE
from opcarve.tasks.shared.texts import LABELLED_TEXTS, MULTILINGUAL, SENTENCE

MAX_USER_REPLIES = 8
"""The most user samples for which a whole reply is compared. All are tokenized, and given to the entries."""
_TRIAL_CONTEXT_LENGTH = 64
"""The entries are first tried in eager PyTorch, with a context window of this length."""
_EXAMPLE_LENGTH = 7
_CALIBRATION_CALLS = 64
"""Calibration takes about this many calls of an entry."""
_FOLDER = Path(__file__).parent

Prompts = Mapping[str, str | Conversation]


def _loader(checkpoint: Checkpoint) -> str:
    return "AutoModelForSeq2SeqLM" if checkpoint.config.is_encoder_decoder else "AutoModelForCausalLM"


def _is_language_model(checkpoint: Checkpoint) -> bool:
    loader = _loader(checkpoint)
    if checkpoint.was_saved_as(loader):
        return True
    if not checkpoint.classes_for(loader):
        return False
    if checkpoint.saved_class is not None:  # Such as a model that also sees pictures, whose language model is taken.
        return bool(checkpoint.saved_class.can_generate())
    # transformers has a decoder for BERT and its like too, which their checkpoints seldom are.
    config = checkpoint.config
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return bool(is_decoder) or not checkpoint.classes_for("AutoModelForMaskedLM")


def fit(checkpoint: Checkpoint) -> Fit:
    """Return how well the model suits the task. Many embedders are saved as the language models that they were."""
    return Fit.PRETRAINED if _is_language_model(checkpoint) else Fit.NONE


def _make_entries(model: Any, context_length: int, precision: str, example: Sequence[int]) -> DecoderEntries:
    if not model.config.is_encoder_decoder:
        return decoder_only(model, context_length=context_length, precision=precision)
    source = torch.tensor([example[: context_length - 1]])
    return encoder_decoder(
        model, source, context_length=context_length, precision=precision, max_source_tokens=context_length
    )


def _cleans_spaces(tokenizer: Any) -> bool:
    """Return whether decoding cleans up spaces. That depends on more than the setting, so it is tried."""
    tokens = tokenizer("Well , well . So ? So ! It 's", add_special_tokens=False)["input_ids"]
    with quiet_transformers():
        if tokenizer.decode(tokens) != tokenizer.decode(tokens, clean_up_tokenization_spaces=False):
            return True
    return bool(tokenizer.clean_up_tokenization_spaces) and type(tokenizer.backend_tokenizer.model).__name__ != "BPE"


def _prefix_lengths(length: int, prompt_count: int) -> list[int]:
    """Return the lengths of the prefixes of one prompt that become samples of `decode`.

    Only a call's last token has logits, so the fewer the prompts, the more prefixes of each are used.
    """
    count = min(max(_CALIBRATION_CALLS // prompt_count, 1), math.ceil(length / 8))
    return [math.ceil(length * (part + 0.8) / count) for part in range(count)]


def _decoder_samples(decoder: DecoderEntries, prompts: Sequence[list[int]]) -> dict[str, Any]:
    """Return calls of `decode` that prefill the prompts."""
    if decoder.max_chunk == 1:
        steps = (
            decoder.decode_inputs([token], position)
            for prompt in prompts
            for position, token in enumerate(prompt[:_CALIBRATION_CALLS])
        )
        return {"decode": list(islice(steps, 4 * _CALIBRATION_CALLS))}
    calls = []
    for prompt in prompts:
        for length in _prefix_lengths(min(len(prompt), decoder.max_chunk), len(prompts)):
            calls.append(decoder.decode_inputs(prompt[:length]))
    return {"decode": calls}


def _encoder_decoder_samples(
    decoder: DecoderEntries, prompts: Sequence[list[int]], reference: Reference, start_token: int
) -> dict[str, Any]:
    """Return calls that encode the prompts and decode the reference's replies to them.

    The two entries run in turn, so each call of `decode` reads the source that was encoded before it.
    """
    encode_calls, decode_calls = [], []
    for prompt in prompts[:_CALIBRATION_CALLS]:
        tokens = [start_token, *reference.reply(prompt).tokens[:-1]]
        for length in _prefix_lengths(len(tokens), len(prompts)):
            encode_calls.append({"source": torch.tensor([prompt])})
            decode_calls.append(decoder.decode_inputs(tokens[:length], source_length=len(prompt)))
    return {"encode": encode_calls, "decode": decode_calls}


def _user_prompts(samples: RawSamples, has_chat: bool) -> Prompts:
    return {
        label: Conversation(sample) if has_chat and isinstance(sample, list) else as_texts({label: sample})[label]
        for label, sample in samples.items()
    }


def _standard_prompts(tokenizer: Any) -> Prompts:
    special_tokens = " and ".join(tokenizer.all_special_tokens[:3])
    return {**LABELLED_TEXTS, "a text with special tokens": f"Both {special_tokens} are words"}


def _tokenize(prompts: Prompts, tokenizer_file: bytes, chat: Mapping[str, Any] | None) -> dict[str, list[int]]:
    """Return the tokens of each prompt that has any, as the build makes them. `compare_text` verifies those."""
    tokenizer = Tokenizer.from_buffer(tokenizer_file)
    tokens = {}
    for label, prompt in prompts.items():
        if isinstance(prompt, str):
            tokens[label] = tokenizer.encode(prompt).ids
            continue
        try:
            tokens[label] = ChatTokenizer(chat or {}, tokenizer).tokenize(prompt.messages, prompt.variables)
        except InputError as error:
            raise InputError(f"in {label}, {error}") from error
    return {label: ids for label, ids in tokens.items() if ids}


def _labels_to_reply_to(user_prompts: Prompts, is_quantised: bool) -> list[str]:
    """Return the labels of the prompts whose whole replies are compared. A quantised build's mean needs more."""
    standard = [label for label, text in LABELLED_TEXTS.items() if is_quantised or text in (SENTENCE, MULTILINGUAL)]
    return [*list(user_prompts)[:MAX_USER_REPLIES], *standard, *REPLIED_TO]


def _c_api(decoder: DecoderEntries, generation: GenerationSettings, has_encoder: bool) -> ExtraCApi:
    return ExtraCApi(
        declarations=_FOLDER / "c/generate.h.jinja",
        definitions=_FOLDER / "c/generate.c.jinja",
        js_helpers=_FOLDER / "js/model_helpers.js.jinja",
        js_methods=_FOLDER / "js/model_methods.js.jinja",
        headers=sorted(_FOLDER.glob("c/*.h")),
        values={
            "decoder": decoder,
            "defaults": generation.defaults,
            "rules": generation.rules,
            "max_source_length": decoder.context_length if has_encoder else 0,
        },
    )


def prepare(request: Request) -> Recipe:
    """Return the recipe of a language model, whose reference is transformers' `generate`."""
    # All that needs no weights comes first, so that a refusal does not wait for their download.
    checkpoint = request.checkpoint
    tokenizer = checkpoint.tokenizer
    tokenizer_file = checkpoint.tokenizer_file()
    has_encoder = checkpoint.config.is_encoder_decoder
    stated = audit_generation_config(checkpoint, checkpoint.classes_for(_loader(checkpoint))[0], HONOURED)
    audit_context_length(request)
    chat, conversations = read_chat(checkpoint, tokenizer_file)
    user_prompts = _user_prompts(request.samples, has_chat=chat is not None)
    prompts: Prompts = {**_standard_prompts(tokenizer), **conversations, **user_prompts}
    all_tokens = _tokenize(prompts, tokenizer_file, chat)

    model = checkpoint.load_weights(_loader(checkpoint)).model
    context_length, notes = choose_context_length(request, model)
    checkpoint.audit.raise_if_refused()
    drop_ignored(checkpoint, model.generation_config)
    reference = Reference(model=model, tokenizer=tokenizer, context_length=context_length)

    trial_prompt = reference.long_prompt(_TRIAL_CONTEXT_LENGTH)
    example = trial_prompt[:_EXAMPLE_LENGTH]
    trial = _make_entries(model, min(context_length, _TRIAL_CONTEXT_LENGTH), "float32", example)
    generation = read_generation_settings(stated, trial.vocabulary_size, has_encoder, checkpoint.label)
    start_token = generation.rules["start_token"]
    reference.require_same_logits(trial, trial_prompt, start_token)
    decoder = _make_entries(model, context_length, request.precision, example)

    tokens = {
        label: reference.leave_room_for_reply(ids)
        for label, ids in all_tokens.items()
        # A tokenizer may have special tokens that the model has no row for.
        if label in user_prompts or max(ids) < decoder.vocabulary_size
    }
    labels = _labels_to_reply_to(user_prompts, request.is_quantised)
    replied_to = {label: tokens[label] for label in labels if label in tokens}
    sample_prompts = [tokens[label] for label in user_prompts if label in tokens] or list(tokens.values())
    if has_encoder:
        entry_samples = _encoder_decoder_samples(decoder, sample_prompts, reference, start_token)
    else:
        entry_samples = _decoder_samples(decoder, sample_prompts)

    def compare(network: Generator) -> Iterator[Comparison]:
        yield from comparisons.compare_text(network, tokenizer, prompts)
        yield from comparisons.compare_options(network, reference, reference.leave_room_for_reply(example))
        yield from comparisons.compare_replies(network, reference, replied_to)
        yield from comparisons.compare_long_prompts(network, reference, decoder)

    return Recipe(
        entries=decoder.entries,
        dynamic=decoder.dynamic,
        entry_samples=entry_samples,
        settings={
            "decoder": decoder.settings,
            "defaults": generation.defaults,
            "decoder_start": [start_token] if has_encoder else None,
            "cleans_spaces": _cleans_spaces(tokenizer),
            "splits_special_tokens": bool(tokenizer.split_special_tokens),
            "chat": chat,
        },
        files={TOKENIZER_FILE: tokenizer_file},
        c_api=_c_api(decoder, generation, has_encoder),
        reference="transformers' generate",
        compare=compare,
        measure=KL_DIVERGENCE,
        notes=notes,
    )
