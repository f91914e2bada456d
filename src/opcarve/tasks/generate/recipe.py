"""From a language model's files to its entries, its settings and what it is verified on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from opcarve.capture.huggingface import quiet_transformers
from opcarve.errors import InputError
from opcarve.native.emit.sources import Addition
from opcarve.runtime.tasks import text as text_file
from opcarve.runtime.tasks.generate import Generator, Prompt
from opcarve.runtime.tasks.generate.chat import render_chat
from opcarve.tasks.encoder import model_limit
from opcarve.tasks.generate.config import HONOURED, read_generation
from opcarve.tasks.generate.entries import Decoding, decoder_only, encoder_decoder
from opcarve.tasks.generate.reference import NEW_TOKENS, Reference
from opcarve.tasks.generation_config import audit_generation_config, drop_ignored
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.samples import TEXTS, texts_among

USUAL_CONTEXT = 4096
USUAL_SOURCE = 1024
"""The cache takes memory for its whole length, so a model that could take more gets this much unless asked."""
MOST_CONTEXT = 1 << 19
MOST_REPLIES = 8
"""Of the user's samples, all are tokenized and given to the entries, and so many are replied to."""
_TRIAL_CONTEXT = 64
_CALLS = 64
"""About as many as calibration takes."""

_QUESTION = [{"role": "user", "content": TEXTS[5]}]
_CONVERSATIONS = {
    "a question": _QUESTION,
    "a conversation": [*_QUESTION, {"role": "assistant", "content": TEXTS[1]}, {"role": "user", "content": TEXTS[3]}],
}


def _context(request: Request, model: Any) -> tuple[int, list[str]]:
    possible, asked = model_limit(model), request.max_length
    if asked is None:
        context = min(possible or MOST_CONTEXT, USUAL_SOURCE if model.config.is_encoder_decoder else USUAL_CONTEXT)
        return context, [] if context == possible else [f"the context is {context:,} tokens; --max-length sets it"]
    if asked > (most := min(possible or MOST_CONTEXT, MOST_CONTEXT)):
        raise InputError(f"--max-length is {asked:,}, and this model's build can take {most:,} tokens; give no more")
    return asked, []


def _decoding(model: Any, context: int, precision: str, example: Sequence[int]) -> Decoding:
    if not model.config.is_encoder_decoder:
        return decoder_only(model, context=context, precision=precision, with_ledger=True)
    source = torch.tensor([example[: context - 1]])
    return encoder_decoder(
        model, source, context=context, precision=precision, longest_source=context, with_ledger=True
    )


def _chat(tokenizer: Any) -> tuple[dict[str, Any] | None, dict[str, Prompt], list[str]]:
    """The chat template's settings, the conversations that it takes, and notes."""
    templates = (
        tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {"default": tokenizer.chat_template}
    )
    if not (default := templates.get("default")):
        return None, {}, ["no chat template is named default, so none is used"] if tokenizer.chat_template else []
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    taken: dict[str, Prompt] = {}
    notes = []
    for label, messages in _CONVERSATIONS.items():
        try:
            render_chat(default, messages, special)  # First in our sandbox, which ends a template that runs away.
            taken[label] = messages
        except InputError as error:
            notes.append(f"on {label}, {str(error).rpartition('; ')[0]}")
    if getattr(tokenizer, "sanitize_control_tokens", False):
        notes.append("sanitize_control_tokens in tokenizer_config.json is not honoured")
    return {"default": default, "tool_use": templates.get("tool_use", default), "special_tokens": special}, taken, notes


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


def _given_prompts(samples: Mapping[str, Any], has_chat: bool) -> dict[str, Prompt]:
    conversations = {label: sample for label, sample in samples.items() if has_chat and isinstance(sample, list)}
    texts_among({label: sample for label, sample in samples.items() if label not in conversations})
    return dict(samples)


def recipe_for(request: Request) -> Recipe:
    checkpoint, tokenizer = request.checkpoint, request.checkpoint.tokenizer
    tokenizer_file = checkpoint.tokenizer_file()
    chat, conversations, chat_notes = _chat(tokenizer)
    given = _given_prompts(request.samples, chat is not None)
    has_encoder = checkpoint.config.is_encoder_decoder
    model_class = checkpoint.classes_for("AutoModelForSeq2SeqLM" if has_encoder else "AutoModelForCausalLM")[0]
    stated = audit_generation_config(checkpoint, model_class, HONOURED)
    model = checkpoint.model()
    drop_ignored(checkpoint, model.generation_config)
    context, context_notes = _context(request, model)
    reference = Reference(model=model, tokenizer=tokenizer, context=context)
    special = f"Both {' and '.join(tokenizer.all_special_tokens[:3])} are words"
    prompts = {**texts_among({}), "a text with special tokens": special, **conversations, **given}
    with quiet_transformers():
        tokens = {label: reference.tokenize(prompt) for label, prompt in prompts.items()}
        long = reference.tokenize(" ".join(TEXTS * 8))
    trial = _decoding(model, min(context, _TRIAL_CONTEXT), "float32", long[:7])
    generation = read_generation(stated, trial.settings["vocabulary"], has_encoder, checkpoint.label)
    start = generation.rules["start_token"]

    def fitted(prompt: list[int], room: int = context) -> list[int]:
        return prompt[: max(room - NEW_TOKENS, room // 2)]

    reference.require_same_logits(trial, reference.reply(fitted(long, trial.settings["context"])), start)
    decoding = _decoding(model, context, request.precision, long[:7])
    replied = [*list(prompts)[:4:3], *conversations, *list(given)[:MOST_REPLIES]]
    asked = {label: fitted(tokens[label]) for label in replied if tokens[label]}
    asked["a long prompt"] = fitted(long[: decoding.settings["chunk"] + 40])
    real = [fitted(tokens[label]) for label in given if tokens[label]] or [
        fitted(each) for each in tokens.values() if each
    ]

    def compare(network: Generator) -> Iterator[Comparison]:
        yield from reference.compare_text(network, prompts)
        for label, prompt in asked.items():
            yield reference.compare_reply(network, label, reference.reply(prompt))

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
            "states_length": generation.states_length,
            "cleans_spaces": cleans_spaces,
            "splits_special_tokens": bool(tokenizer.split_special_tokens),
            "chat": chat,
        },
        files={text_file.FILE: tokenizer_file},
        addition=Addition(
            "generate", {**constants, "rules": generation.rules, "longest_source": context if has_encoder else 0}
        ),
        reference="transformers' generate",
        compare=compare,
        notes=[*context_notes, *chat_notes],
    )
