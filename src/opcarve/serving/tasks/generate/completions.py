"""OpenAI's `/v1/completions`, which continues texts or token ids without a chat template."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.engine.jobs import GREEDY, Job
from opcarve.runtime.tasks.generate.reply import ReplyDelta
from opcarve.serving import limits
from opcarve.serving.errors import ApiError, too_large, unsupported
from opcarve.serving.service import Answer, Events, event, prepared
from opcarve.serving.tasks.generate.chat import DONE
from opcarve.serving.tasks.generate.choices import Choice, Update, whole_choices
from opcarve.serving.tasks.generate.model import LanguageModel, finite, usage_of
from opcarve.serving.tasks.generate.options import GenerationRequest

_DEFAULT_MAX_TOKENS = 16
"""This is OpenAI's default for this route alone."""
_TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1, fail_fast=True)]
_Prompts = Annotated[list[str | _TokenIds], Field(min_length=1, max_length=limits.MAX_CHOICES, fail_fast=True)]


class CompletionRequest(GenerationRequest):
    prompt: str | _TokenIds | _Prompts = Field(description="Token ids are the model's own.")
    max_tokens: int | None = Field(_DEFAULT_MAX_TOKENS, ge=0, description="0 goes with echo, and null is no limit.")
    n: int | None = Field(None, ge=1, le=limits.MAX_CHOICES)
    best_of: int | None = Field(None, description="Only n is taken.")
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)
    echo: bool | None = None
    suffix: str | None = Field(None, description="Only an empty one is taken.")

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else list(self.prompt)


def _choices(model: LanguageModel, request: CompletionRequest) -> list[Choice]:
    """Check a request, and return the choices of its first prompt, then those of its second, and so on."""
    count = request.n or 1
    if request.suffix:
        raise unsupported("suffix", "the model only continues a text; leave it out")
    if request.best_of not in (None, count):
        raise unsupported("best_of", "no choice is left out; give n instead")
    if request.max_tokens == 0 and not request.echo:
        raise ApiError("max_tokens is 0, which goes with echo; give 1 or more", param="max_tokens")
    if request.echo and request.logprobs is not None and model.network.settings["decoder_start"]:
        raise unsupported("echo", "an encoder gives its prompt no log-probabilities; leave out echo or logprobs")
    if count * len(request.prompts) > limits.MAX_CHOICES:
        raise too_large(f"the request is past the limit of {limits.MAX_CHOICES} choices; send fewer prompts", "prompt")
    options = model.options_of(request, count, has_grammar=False)
    options |= {"max_new_tokens": 1 if request.max_tokens == 0 else request.max_tokens, "logprobs": request.logprobs}
    choices = []
    for prompt in request.prompts:
        model.check_characters(len(prompt))
        jobs = model.network.jobs_with_parsers(prompt, count, parses_markers=False, **options)
        choices += [Choice(job, parser, request.stop_strings) for job, parser in jobs]
    return choices


class _NoText:
    """The parser of a choice whose text is not wanted."""

    def feed(self, token: int) -> list[ReplyDelta]:
        return []

    def finish(self, is_cut: bool) -> list[ReplyDelta]:
        return []


def _scoring_choice(tokens: Array, alternatives: int) -> Choice:
    """Return a choice that is forced to repeat a prompt, since the engine gives log-probabilities only of replies."""

    def force(logits: Array, reply: list[int]) -> None:
        logits[:] = -np.inf
        logits[tokens[1 + len(reply)]] = 0

    options = GREEDY | {"max_new_tokens": len(tokens) - 1, "logprobs": alternatives}
    return Choice(Job(tokens=tokens[:1], options=options, hook=force), _NoText())


async def _echoes(model: LanguageModel, request: CompletionRequest, choices: list[Choice]) -> list[Update]:
    """Return each choice's prompt as its first update. Without `max_tokens`, that is also its last."""
    count = request.n or 1
    prompts = [choice.request.job.tokens for choice in choices[::count]]
    rows: list[list[Array]] = [[] for _ in prompts]
    scored = [index for index, tokens in enumerate(prompts) if len(tokens) > 1]
    if request.logprobs is not None and scored:
        wholes = await model.complete([_scoring_choice(prompts[index], request.logprobs) for index in scored])
        for index, whole in zip(scored, wholes, strict=True):
            if whole.choice.request.tokens != prompts[index][1:].tolist():
                raise unsupported("echo", "the model's generation config rules out this prompt; leave out logprobs")
            rows[index] = whole.logprobs
    texts = [prompt if isinstance(prompt, str) else model.network.detokenize(prompt) for prompt in request.prompts]
    echoes = []
    for index, choice in enumerate(choices):
        choice.index = index
        deltas = [ReplyDelta(text=texts[index // count])]
        echoes.append(Update(choice, deltas, rows[index // count], "length" if request.max_tokens == 0 else None))
    return echoes


class _Writer:
    """This writes the updates of one request's choices, and keeps count of where each token stands in its text."""

    def __init__(self, model: LanguageModel, request: CompletionRequest, count: int) -> None:
        self._model = model
        self._request = request
        self._offsets = [0] * count
        self._has_begun = [False] * count

    def _spelling(self, token: int) -> str:
        """Return a token's text. A part of a character is written as OpenAI writes it, so that no two are alike."""
        spelling = self._model.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _logprobs(self, update: Update) -> dict[str, list[Any]]:
        index = update.choice.index
        rows = [row.tolist() for row in update.logprobs]
        tokens = [row[0][0] for row in rows]
        chosen: list[Any] = [finite(row[0][1]) for row in rows]
        likeliest: list[Any] = [
            {self._spelling(token): finite(logprob) for token, logprob in (*row[1:], row[0]) if token >= 0}
            for row in rows
        ]
        if self._request.echo and not self._has_begun[index]:  # Nothing predicts a prompt's first token.
            tokens, chosen, likeliest = (
                [update.choice.request.job.tokens[0], *tokens],
                [None, *chosen],
                [None, *likeliest],
            )
        self._has_begun[index] = True
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += self._model.characters_of(token)
        spellings = list(map(self._spelling, tokens))
        return {"tokens": spellings, "token_logprobs": chosen, "top_logprobs": likeliest, "text_offset": offsets}

    def choice(self, update: Update) -> dict[str, Any]:
        return {
            "index": update.choice.index,
            "text": "".join(delta.text for delta in update.deltas),
            "logprobs": None if self._request.logprobs is None else self._logprobs(update),
            "finish_reason": update.finish_reason,
        }


async def _updates(
    model: LanguageModel, request: CompletionRequest, choices: list[Choice]
) -> AsyncGenerator[list[Update], None]:
    if request.echo:
        yield await _echoes(model, request, choices)
    if request.max_tokens != 0:
        async with aclosing(model.updates(choices)) as batches:
            async for updates in batches:
                yield updates


async def _events(
    model: LanguageModel, request: CompletionRequest, head: dict[str, Any], choices: list[Choice]
) -> Events:
    writer = _Writer(model, request, len(choices))
    async with aclosing(_updates(model, request, choices)) as batches:
        async for updates in batches:
            yield b"".join(event({**head, "choices": [writer.choice(update)]}) for update in updates)
    usage = event({**head, "choices": [], "usage": usage_of(choices, request.n or 1)}) if request.wants_usage else b""
    yield usage + DONE


async def completions(model: LanguageModel, request: CompletionRequest, is_large: bool) -> Answer:
    is_slow = is_large or request.regex is not None or len(request.prompts) * (request.n or 1) > 1
    choices = await prepared(lambda: _choices(model, request), is_slow)
    head = {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": model.name,
    }
    if request.stream:
        return _events(model, request, head, choices)
    wholes = await whole_choices(_updates(model, request, choices), len(choices))
    answers = list(map(_Writer(model, request, len(choices)).choice, wholes))
    return {**head, "choices": answers, "usage": usage_of(choices, request.n or 1)}
