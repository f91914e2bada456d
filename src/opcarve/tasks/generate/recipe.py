"""From a language model's files to its entries, its settings and what it is verified on."""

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
from opcarve.reference.raw_samples import as_texts
from opcarve.runtime.tasks import text as text_file
from opcarve.runtime.tasks.generate import Generator
from opcarve.runtime.tasks.generate.conversation import ChatTokenizer
from opcarve.tasks.generate import comparisons
from opcarve.tasks.generate.chat import REPLIED_TO, Conversation, read_chat
from opcarve.tasks.generate.config import HONOURED, read_generation
from opcarve.tasks.generate.context_length import audit_context, choose_context
from opcarve.tasks.generate.reference import Reference
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.shared.decoder_entries import Decoding, decoder_only, encoder_decoder
from opcarve.tasks.shared.generation_config import audit_generation_config, drop_ignored
from opcarve.tasks.shared.measures import KL_DIVERGENCE
from opcarve.tasks.shared.texts import STANDARD_TEXTS, TEXTS

_C, _JS = Path(__file__).parent / "c", Path(__file__).parent / "js"
MOST_REPLIES = 8
"""The most user samples for which a whole reply is compared. All are tokenized, and given to the entries."""
_TRIAL_CONTEXT = 64
_CALLS = 64
"""About as many as calibration takes."""


def _decoding(model: Any, context: int, precision: str, example: Sequence[int]) -> Decoding:
    if not model.config.is_encoder_decoder:
        return decoder_only(model, context=context, precision=precision, with_ledger=True)
    source = torch.tensor([example[: context - 1]])
    return encoder_decoder(
        model, source, context=context, precision=precision, longest_source=context, with_ledger=True
    )


def _cleans_spaces(tokenizer: Any) -> bool:
    """Whether transformers does so depends on more than the setting, so it is seen from what the setting changes."""
    tokens = tokenizer("Well , well . So ? So ! It 's", add_special_tokens=False)["input_ids"]
    if tokenizer.decode(tokens) != tokenizer.decode(tokens, clean_up_tokenization_spaces=False):
        return True
    return bool(tokenizer.clean_up_tokenization_spaces) and type(tokenizer.backend_tokenizer.model).__name__ != "BPE"


def _cuts(length: int, texts: int) -> list[int]:
    """Only a call's last token has logits, so the fewer the texts, the more of each one's beginnings are used."""
    count = min(max(_CALLS // texts, 1), math.ceil(length / 8))
    return [math.ceil(length * (part + 0.8) / count) for part in range(count)]


def _entry_samples(
    decoding: Decoding, prompts: Sequence[list[int]], reference: Reference, start: int
) -> dict[str, Any]:
    chunk = decoding.settings["chunk"]
    if "encode" in decoding.entries:  # The entries run in turn, so each call reads the source before it.
        sources, calls = [], []
        for prompt in prompts[:_CALLS]:
            said = [start, *reference.reply(prompt).tokens[:-1]]
            for cut in _cuts(len(said), len(prompts)):
                sources.append({"source": torch.tensor([prompt])})
                calls.append(decoding.call(said[:cut], 0, len(prompt)))
        return {"encode": sources, "decode": calls}
    if chunk == 1:
        steps = (decoding.call([token], at) for prompt in prompts for at, token in enumerate(prompt[:_CALLS]))
        return {"decode": list(islice(steps, 4 * _CALLS))}
    return {
        "decode": [decoding.call(each[:cut]) for each in prompts for cut in _cuts(min(len(each), chunk), len(prompts))]
    }


def _given_prompts(samples: Mapping[str, Any], has_chat: bool) -> dict[str, str | Conversation]:
    return {
        label: Conversation(sample) if has_chat and isinstance(sample, list) else as_texts({label: sample})[label]
        for label, sample in samples.items()
    }


def _tokens(
    prompts: Mapping[str, str | Conversation], tokenizer_file: bytes, chat: Mapping[str, Any] | None
) -> dict[str, list[int]]:
    """The tokens of each prompt that has any. That they are transformers' own is verified apart."""
    tokenizer, tokens = Tokenizer.from_buffer(tokenizer_file), {}
    for label, prompt in prompts.items():
        if isinstance(prompt, str):
            tokens[label] = tokenizer.encode(prompt).ids
            continue
        try:
            tokens[label] = ChatTokenizer(chat or {}, tokenizer).tokenize(prompt.messages, prompt.variables)
        except InputError as error:
            raise InputError(f"in {label}, {error}") from error
    return {label: ids for label, ids in tokens.items() if ids}


def recipe_for(request: Request, loader: str) -> Recipe:
    checkpoint, tokenizer = request.checkpoint, request.checkpoint.tokenizer
    has_encoder, tokenizer_file = checkpoint.config.is_encoder_decoder, checkpoint.tokenizer_file()
    stated = audit_generation_config(checkpoint, checkpoint.classes_for(loader)[0], HONOURED)
    audit_context(request)
    chat, conversations = read_chat(checkpoint, tokenizer_file)
    given = _given_prompts(request.samples, chat is not None)
    special = f"Both {' and '.join(tokenizer.all_special_tokens[:3])} are words"
    texts = STANDARD_TEXTS
    prompts: dict[str, str | Conversation] = {**texts, "a text with special tokens": special, **conversations, **given}
    tokens = _tokens(prompts, tokenizer_file, chat)

    model = checkpoint.load_weights(loader).model
    context, notes = choose_context(request, model)
    checkpoint.audit.settle()
    drop_ignored(checkpoint, model.generation_config)
    reference = Reference(model=model, tokenizer=tokenizer, context=context)
    long = reference.long_text(_TRIAL_CONTEXT)
    trial = _decoding(model, min(context, _TRIAL_CONTEXT), "float32", long[:7])
    generation = read_generation(stated, trial.settings["vocabulary"], has_encoder, checkpoint.label)
    start = generation.rules["start_token"]
    reference.require_same_logits(trial, reference.reply(reference.fitted(long, trial.settings["context"])), start)
    decoding = _decoding(model, context, request.precision, long[:7])

    # A tokenizer may have special tokens that the model has no row for.
    usable = {label: ids for label, ids in tokens.items() if label in given or max(ids) < trial.settings["vocabulary"]}
    fitted = {label: reference.fitted(ids) for label, ids in usable.items()}
    # A quantised build is judged by a mean, which wants more than two texts.
    own_texts = [label for label, text in texts.items() if request.is_quantised or text in (TEXTS[0], TEXTS[3])]
    replied = [*list(given)[:MOST_REPLIES], *own_texts, *REPLIED_TO]
    asked = {label: fitted[label] for label in replied if label in fitted}
    real = [fitted[label] for label in given if label in fitted] or list(fitted.values())

    def compare(network: Generator) -> Iterator[Comparison]:
        yield from comparisons.compare_text(network, tokenizer, prompts)
        yield from comparisons.compare_options(network, reference, reference.fitted(long[:7]))
        yield from comparisons.compare_replies(network, reference, asked)
        yield from comparisons.compare_far(network, reference, decoding.has_positions)

    constants = {"decoder": decoding.settings, "defaults": generation.defaults}
    with quiet_transformers():
        cleans_spaces = _cleans_spaces(tokenizer)
    return Recipe(
        entries=decoding.entries,
        dynamic=decoding.dynamic,
        entry_samples=_entry_samples(decoding, real, reference, start),
        settings={
            **constants,
            "decoder_start": [start] if has_encoder else None,
            "cleans_spaces": cleans_spaces,
            "splits_special_tokens": bool(tokenizer.split_special_tokens),
            "chat": chat,
        },
        files={text_file.TOKENIZER_FILE: tokenizer_file},
        addition=ExtraCApi(
            declarations=_C / "generate.h.jinja",
            definitions=_C / "generate.c.jinja",
            js_helpers=_JS / "generate_helpers.js.jinja",
            js_methods=_JS / "generate.js.jinja",
            headers=sorted(_C.glob("*.h")),
            values={**constants, "rules": generation.rules, "longest_source": context if has_encoder else 0},
        ),
        reference="transformers' generate",
        compare=compare,
        measure=KL_DIVERGENCE,
        notes=notes,
    )
