"""The recipe of a language model: its entries, its settings, its C, and what it is verified on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tokenizers import Tokenizer

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError
from opcarve.reference.raw_samples import RawSamples, as_texts
from opcarve.runtime.tasks.generate import Generator
from opcarve.runtime.tasks.generate.conversation import ChatTokenizer
from opcarve.runtime.tasks.generate.token_texts import token_texts
from opcarve.runtime.tasks.text import TOKENIZER_FILE
from opcarve.tasks.generate import comparisons
from opcarve.tasks.generate.chat import REPLIED_TO, Conversation, read_chat
from opcarve.tasks.generate.config import HONOURED, read_generation_settings
from opcarve.tasks.generate.context_length import context_notes, default_context, longest_context
from opcarve.tasks.generate.reference import Reference
from opcarve.tasks.recipe import Comparison, Fit, Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.engine.c_api import engine_c_api
from opcarve.tasks.shared.engine.entries import DecoderEntries, Source, decoder_entries
from opcarve.tasks.shared.engine.samples import MAX_CALLS, entry_samples
from opcarve.tasks.shared.generation_config import audit_generation_config, drop_ignored
from opcarve.tasks.shared.measures import KL_DIVERGENCE
from opcarve.tasks.shared.texts import LABELLED_TEXTS, MULTILINGUAL, SENTENCE, calibration_passages

MAX_USER_REPLIES = 8
"""The most user samples for which a whole reply is compared. All are tokenized, and given to the entries."""
_TRIAL_LENGTH = 64
"""The entries are first tried in eager PyTorch, on a prompt and a reply of this length together."""
_EXAMPLE_LENGTH = 7
_CALLS_FOR_8_BITS = 2
"""Without GPTQ-style rounding, calibration needs only a few hundred tokens."""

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


def _make_entries(request: Request, model: Any, example: Sequence[int]) -> DecoderEntries:
    """Return the entries at the build's context length. The default one depends on what a token takes in the cache."""

    def entries_for(context_length: int) -> DecoderEntries:
        source = None
        if model.config.is_encoder_decoder:
            source = Source(example=torch.tensor([example[: context_length - 1]]), max_tokens=context_length)
        return decoder_entries(
            model, source, context_length=context_length, precision=request.precision, is_fallback=request.is_fallback
        )

    decoder = entries_for(longest_context(request, model))
    context_length = request.max_length or default_context(decoder)
    return decoder if context_length == decoder.context_length else entries_for(context_length)


def _cleans_spaces(tokenizer: Any) -> bool:
    """Return whether decoding cleans up spaces. That depends on more than the setting, so it is tried."""
    tokens = tokenizer("Well , well . So ? So ! It 's", add_special_tokens=False)["input_ids"]
    with quiet_transformers():
        if tokenizer.decode(tokens) != tokenizer.decode(tokens, clean_up_tokenization_spaces=False):
            return True
    return bool(tokenizer.clean_up_tokenization_spaces) and type(tokenizer.backend_tokenizer.model).__name__ != "BPE"


def _entry_samples(
    decoder: DecoderEntries, prompts: Sequence[list[int]], reference: Reference, start_token: int
) -> dict[str, Any]:
    """Return calls that prefill the prompts, or that encode them and then decode the reference's replies."""
    if not decoder.source:
        return entry_samples(decoder, prompts)
    prompts = prompts[:MAX_CALLS]
    replies = [[start_token, *reference.reply(prompt).tokens[:-1]] for prompt in prompts]
    return entry_samples(decoder, replies, [torch.tensor([prompt]) for prompt in prompts])


def _calibration_samples(
    request: Request, decoder: DecoderEntries, tokenizer: Any, user_prompts: Sequence[list[int]], start_token: int
) -> dict[str, Any]:
    """Return calls on the user's prompts and then on the default text. An encoder-decoder is made to copy them."""
    if not request.is_quantised or decoder.max_chunk == 1:
        return {}
    passages = (tokenizer(passage, verbose=False)["input_ids"] for passage in calibration_passages())
    known = ([token for token in tokens if token < decoder.vocabulary_size] for tokens in passages)
    length = min(decoder.max_chunk, decoder.context_length - 1)
    prompts = [tokens[:length] for tokens in (*user_prompts[:MAX_CALLS], *known) if tokens]
    max_calls = len(prompts) if request.may_have_4_bits else _CALLS_FOR_8_BITS
    if not decoder.source:
        return entry_samples(decoder, prompts, max_calls=max_calls)
    replies = [[start_token, *prompt[:-1]] for prompt in prompts]
    return entry_samples(decoder, replies, [torch.tensor([prompt]) for prompt in prompts], max_calls)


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


def prepare(request: Request) -> Recipe:
    """Return the recipe of a language model, whose reference is transformers' `generate`."""
    # All that needs no weights comes first, so that a refusal does not wait for their download.
    checkpoint = request.checkpoint
    tokenizer = checkpoint.tokenizer
    tokenizer_file = checkpoint.tokenizer_file()
    has_encoder = checkpoint.config.is_encoder_decoder
    stated = audit_generation_config(checkpoint, checkpoint.classes_for(_loader(checkpoint))[0], HONOURED)
    chat, conversations = read_chat(checkpoint, tokenizer_file)
    user_prompts = _user_prompts(request.samples, has_chat=chat is not None)
    prompts: Prompts = {**_standard_prompts(tokenizer), **conversations, **user_prompts}
    all_tokens = _tokenize(prompts, tokenizer_file, chat)

    model = checkpoint.load_weights(_loader(checkpoint)).model
    longest = longest_context(request, model)
    checkpoint.audit.raise_if_refused()
    drop_ignored(checkpoint, model.generation_config)
    reference = Reference(model=model, tokenizer=tokenizer, context_length=longest)
    trial_prompt = reference.long_prompt(_TRIAL_LENGTH)
    example = trial_prompt[:_EXAMPLE_LENGTH]
    decoder = _make_entries(request, model, example)
    reference = replace(reference, context_length=decoder.context_length, decodes_singly=decoder.max_chunk == 1)
    generation = read_generation_settings(stated, decoder.vocabulary_size, has_encoder, checkpoint.label)
    start_token = generation.rules.start_token
    reference.require_same_logits(decoder, reference.leave_room_for_reply(trial_prompt, _TRIAL_LENGTH), start_token)

    tokens = {
        label: reference.leave_room_for_reply(ids)
        for label, ids in all_tokens.items()
        # A tokenizer may have special tokens that the model has no row for.
        if label in user_prompts or max(ids) < decoder.vocabulary_size
    }
    labels = _labels_to_reply_to(user_prompts, request.is_quantised)
    replied_to = {label: tokens[label] for label in labels if label in tokens}
    user_tokens = [tokens[label] for label in user_prompts if label in tokens]
    entries = decoder.examples()
    stop_texts = token_texts(Tokenizer.from_buffer(tokenizer_file)) if generation.defaults["stop_strings"] else []

    def compare(network: Generator) -> Iterator[Comparison]:
        yield from comparisons.compare_text(network, tokenizer, prompts)
        yield from comparisons.compare_options(network, reference, reference.leave_room_for_reply(example))
        yield from comparisons.compare_replies(network, reference, replied_to)
        yield from comparisons.compare_beams(network, reference, replied_to)
        yield from comparisons.compare_batch(network, replied_to)
        yield from comparisons.compare_long_prompts(network, reference, decoder, to_the_end=bool(request.max_length))

    return Recipe(
        entries=entries,
        dynamic=decoder.dynamic(entries),
        entry_samples=_entry_samples(decoder, user_tokens or list(tokens.values()), reference, start_token),
        calibration_samples=_calibration_samples(request, decoder, tokenizer, user_tokens, start_token),
        settings={
            "decoder": decoder.settings,
            "defaults": generation.defaults,
            "decoder_start": [start_token] if has_encoder else None,
            "cleans_spaces": _cleans_spaces(tokenizer),
            "splits_special_tokens": bool(tokenizer.split_special_tokens),
            "chat": chat,
        },
        files={TOKENIZER_FILE: tokenizer_file},
        c_api=engine_c_api(decoder, entries, generation.defaults, generation.rules, stop_texts),
        reference="transformers' generate",
        compare=compare,
        measure=KL_DIVERGENCE,
        notes=[*context_notes(request, decoder), *decoder.notes],
        has_fallback=decoder.is_batched,
    )
