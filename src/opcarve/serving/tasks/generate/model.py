"""A loaded language model, which checks prompts, and generates their choices for any number of requests at once."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any

from opcarve.errors import InputError
from opcarve.runtime.tasks.engine.binding import ContextLengthError, Engine
from opcarve.runtime.tasks.generate import Generator
from opcarve.runtime.tasks.generate.token_texts import token_texts
from opcarve.serving import limits
from opcarve.serving.cores import Cores
from opcarve.serving.errors import ApiError, too_large
from opcarve.serving.metrics import ModelMetrics
from opcarve.serving.service import Service
from opcarve.serving.tasks.generate import scheduler
from opcarve.serving.tasks.generate.choices import Choice, Update, whole_choices
from opcarve.serving.tasks.generate.options import GenerationRequest

_LOWEST_LOGPROB = -9999.0
"""OpenAI gives this for a token that cannot occur, since JSON has no infinity."""


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


class LanguageModel(Service):
    """What the routes of generation need of a build."""

    network: Generator

    def __init__(self, name: str, network: Generator, cores: Cores, metrics: ModelMetrics) -> None:
        super().__init__(name, network, cores, metrics)
        if not isinstance(network.engine, Engine):
            raise InputError(f"the build in {network.folder} is of a release that cannot be served; build it again")
        self.context_length: int = network.settings["decoder"]["context"]
        self._token_bytes = token_texts(network.tokenizer)
        added = network.tokenizer.get_added_tokens_decoder().items()
        vocabulary_size = network.settings["decoder"]["vocabulary"]
        self._added_tokens = {entry.content: token for token, entry in added if token < vocabulary_size}
        self._special_tokens = {token for token, entry in added if entry.special}
        with suppress(InputError):  # This compiles the chat template, which would delay the first reply.
            network.tokenize([{"role": "user", "content": "Hello"}])
        self._scheduler = scheduler.Scheduler(name, cores, metrics, network.engine, network.limits["max_sequences"])

    def details(self) -> dict[str, Any]:
        chat = self.network.settings["chat"]
        return {"context_length": self.context_length, "tools": bool(chat) and not chat["tools_refusal"]}

    def close(self) -> None:
        self._scheduler.close()

    def token_bytes(self, token: int) -> bytes:
        """Return what a token adds to a text, which may be a part of a character."""
        return self._token_bytes[token] if token < len(self._token_bytes) else b""

    def characters_of(self, token: int) -> int:
        """Return how many characters of a text begin in a token. A special token is in no text."""
        if token in self._special_tokens:
            return 0
        return sum(byte & 0xC0 != 0x80 for byte in self.token_bytes(token))

    def check_characters(self, count: int) -> None:
        """Refuse a prompt that is far too long, without the seconds that tokenizing it could take."""
        if count > limits.MAX_CHARACTERS_PER_TOKEN * self.context_length:
            raise ContextLengthError(
                f"the prompt has {count:,} characters, far more than a context window of {self.context_length} tokens "
                "takes; shorten it, or build with a larger --max-length"
            )

    def options_of(self, request: GenerationRequest, choices: int, has_grammar: bool) -> dict[str, Any]:
        """Return a request's options. A stop string that is a token of its own ends the reply as an end token does.

        A special token is in no text, and a marker is in no answer, so neither would be found there.
        """
        defaults = self.network.settings["defaults"]
        options = request.options(defaults["do_sample"], choices)
        if (has_grammar or request.regex is not None) and request.stop_strings:
            raise ApiError(
                "stop could end a reply before it has the form that is asked for; leave it out", param="stop"
            )
        if stop_tokens := [self._added_tokens[text] for text in request.stop_strings if text in self._added_tokens]:
            options["eos_token_id"] = [*options.get("eos_token_id", defaults["eos_token_id"]), *stop_tokens]
        return options

    def _check_logprobs(self, choices: Sequence[Choice]) -> None:
        most = 0
        for options in (choice.request.job.options for choice in choices):
            longest = self.context_length if options["max_new_tokens"] < 0 else options["max_new_tokens"]
            most += min(longest, self.context_length) * (1 + options["logprobs"])
        if most > limits.MAX_LOGPROBS:
            limit = f"{limits.MAX_LOGPROBS:,} log-probabilities"
            raise too_large(f"the answer could pass the limit of {limit}; give a smaller max_tokens, or ask for fewer")

    async def updates(self, choices: Sequence[Choice]) -> AsyncGenerator[list[Update], None]:
        """Generate the choices, and yield their updates as they come. Closing this cancels whatever is left."""
        self._check_logprobs(choices)
        news = asyncio.Event()
        for index, choice in enumerate(choices):
            choice.index = index
        self._scheduler.submit([scheduler.Sequence(choice.request, news) for choice in choices])
        unfinished = list(choices)
        try:
            while unfinished:
                await news.wait()
                news.clear()
                if updates := [update for choice in unfinished for update in choice.read()]:
                    unfinished = [choice for choice in unfinished if not choice.finish_reason]
                    yield updates
        finally:
            for choice in unfinished:
                choice.request.is_abandoned = True

    async def complete(self, choices: Sequence[Choice]) -> list[Update]:
        """Generate the choices, and return the whole of each."""
        return await whole_choices(self.updates(choices), len(choices))


def usage_of(choices: Sequence[Choice], choices_per_prompt: int) -> dict[str, Any]:
    """Return OpenAI's count of tokens, in which a prompt counts once however many choices it has."""
    prompts = [choice.request for choice in choices[::choices_per_prompt]]
    prompt_tokens = sum(len(request.job.tokens) for request in prompts)
    completion_tokens = sum(choice.completion_tokens for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in prompts)},
    }
