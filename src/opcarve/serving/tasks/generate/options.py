"""The parameters that the routes of generation share, and the options of the runtime that they stand for."""

from typing import Annotated, Any

from pydantic import Field

from opcarve.serving import limits
from opcarve.serving.service import Body, Strict

_SEED_COUNT = 2**64 - 1
_NO_EFFECT = "This has no effect."
_StopString = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
_AS_IN_PYTHON = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "prompt_lookup_num_tokens",
    "regex",
)


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = Field(None, description=_NO_EFFECT)


class GenerationRequest(Body):
    """What is left out is as in the model's generation config."""

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 keep every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = Field(
        None, max_length=limits.MAX_BIASES, description="By the model's own token ids."
    )
    min_tokens: int | None = Field(None, ge=0)
    ignore_eos: bool | None = Field(None, description="Go on past an end token.")
    prompt_lookup_num_tokens: int | None = Field(None, ge=0, description="0 turns prompt lookup off.")
    regex: str | None = Field(None, description="A regular expression that the whole reply must match.")
    stop: _StopString | Annotated[list[_StopString], Field(max_length=limits.MAX_STOP_STRINGS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    store: bool | None = Field(None, description="Nothing is ever stored.")
    metadata: dict[str, Any] | None = Field(None, description=_NO_EFFECT)
    service_tier: str | None = Field(None, description=_NO_EFFECT)
    safety_identifier: str | None = Field(None, description=_NO_EFFECT)
    prompt_cache_key: str | None = Field(None, description=_NO_EFFECT)
    prompt_cache_retention: str | None = Field(None, description=_NO_EFFECT)

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def wants_usage(self) -> bool:
        """Whether a stream is to end with a chunk of usage."""
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self, samples_by_default: bool, choices: int) -> dict[str, Any]:
        """Return the options of `Generator.reply` that these parameters set."""
        options = {name: getattr(self, name) for name in _AS_IN_PYTHON}
        options["min_new_tokens"] = self.min_tokens
        options["top_k"] = None if self.top_k is None else max(self.top_k, 0)
        options["seed"] = None if self.seed is None else self.seed % _SEED_COUNT
        options["eos_token_id"] = [] if self.ignore_eos else None
        if self.temperature is None:
            # OpenAI's clients take sampling for granted, and these would mean nothing without it.
            has_filter = self.top_p not in (None, 1) or bool(options["top_k"] or self.min_p)
            options["do_sample"] = samples_by_default or has_filter or choices > 1
        return {name: value for name, value in options.items() if value is not None}
