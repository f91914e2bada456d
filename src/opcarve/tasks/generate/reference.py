"""The reference of a build: transformers' `generate`, with the model's own generation config."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of
from opcarve.reference.together import call_together
from opcarve.tasks.shared.engine.entries import DecoderEntries
from opcarve.tasks.shared.engine.step import cache_parameter_of, call_model
from opcarve.tasks.shared.texts import TEXTS

NEW_TOKENS = 12
"""The length of each reply that is compared."""
_LOGIT_TOLERANCE = 1e-3
"""This is a share of the largest logit. The entries are held to a tighter bound; this one finds a misread KV cache."""
_MAX_UNCHUNKED_PREFILL = 8192
"""The mask of a prefill that is done at once takes memory with the square of its length."""
_PREFILL_CHUNK = 1024
_TRIAL_CHUNK = 22
"""The entries take the trial's prompt and reply in a few steps, since each reads all the weights."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A reply of the reference, with the logits from which each of its tokens was chosen."""

    prompt: list[int]
    decoder_prefix: list[int]
    """The tokens that an encoder-decoder's reply was made to begin with."""
    tokens: list[int]
    logits: Tensor
    """One row for each token, as the model gave it."""
    filtered_logits: Tensor
    """The same rows after the generation config's rules and the sampling filters."""
    options: Mapping[str, Any]


def allowed_error(logits: Tensor) -> float:
    """Return how far one of these logits may be off."""
    return _LOGIT_TOLERANCE * float(logits.nan_to_num(0, 0, 0).abs().max())


def logits_difference(actual_rows: Iterable[Any], expected_rows: Tensor) -> str | None:
    """Describe the first step at which logits are too far from those expected, or return None."""
    for step, (actual, expected) in enumerate(zip(actual_rows, expected_rows, strict=True)):
        error = float((torch.as_tensor(actual) - expected)[expected.isfinite()].abs().max())
        allowed = allowed_error(expected)
        if not error <= allowed:  # NaN fails too.
            return f"a logit of token {step + 1} is off by {error:.2g}, not {allowed:.2g}"
    return None


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Hide transformers' warnings, and leave the caller's random numbers as they were."""
    with quiet_transformers(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        yield


def _eager_logits(decoder: DecoderEntries, reply: Reply, start_token: int) -> Tensor:
    """Return the entries' logits for each token of a reply, with a KV cache that does not round."""
    exact = replace(decoder, sizes=decoder.sizes._replace(dtype=torch.float32))
    prefilled, sources = ([start_token], [torch.tensor([reply.prompt])]) if decoder.source else (reply.prompt, [])
    (logits,) = exact.eager_logits([[*prefilled, *reply.tokens[:-1]]], sources, _TRIAL_CHUNK)
    return logits[-len(reply.tokens) :]


@dataclass(frozen=True, kw_only=True)
class Reference:
    """transformers' model and tokenizer, kept within the build's context length."""

    model: Any
    tokenizer: Any
    context_length: int
    decodes_singly: bool = False
    """Whether a decoder's forced tokens are fed one at a time, as a reply's are. Some decoders know no other way."""

    def long_prompt(self, length: int) -> list[int]:
        """Return `length` tokens of the standard texts, repeated as often as that takes."""
        text = " ".join(TEXTS)
        repeats = length // len(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]) + 2
        return list(self.tokenizer(" ".join([text] * repeats), verbose=False)["input_ids"][:length])

    def leave_room_for_reply(self, prompt: list[int], context_length: int | None = None) -> list[int]:
        """Return as much of the prompt as leaves room for a reply in the context window."""
        room = min(context_length or self.context_length, self.context_length)
        return prompt[: max(room - NEW_TOKENS, room // 2)]

    def _cache_before_last(self, source: Tensor, decoder_prefix: Sequence[int]) -> EncoderDecoderCache:
        """Return a cache with the decoder's start token and all of its prefix but the last."""
        start = self.model.generation_config.decoder_start_token_id
        start = self.model.generation_config.bos_token_id if start is None else start
        cache, hidden = EncoderDecoderCache(DynamicCache(), DynamicCache()), self.model.get_encoder()(source)[0]
        for token in (decoder_prefix if decoder_prefix[0] == start else [start, *decoder_prefix])[:-1]:
            call_model(self.model, torch.tensor([[token]]), cache, hidden)
        return cache

    def _generate(self, prompt: Sequence[int], decoder_prefix: Sequence[int], options: Mapping[str, Any]) -> Any:
        tokens = torch.tensor([prompt])
        inputs: dict[str, Any] = {"attention_mask": torch.ones_like(tokens), "tokenizer": self.tokenizer}
        if decoder_prefix:  # `generate` puts the decoder's start token before these.
            inputs["decoder_input_ids"] = torch.tensor([decoder_prefix])
        if len(prompt) > _MAX_UNCHUNKED_PREFILL and not self.model.config.is_encoder_decoder:
            inputs["prefill_chunk_size"] = _PREFILL_CHUNK
        outputs_wanted = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
        try:
            with _undisturbed():
                torch.manual_seed(0)
                if decoder_prefix and self.decodes_singly:
                    inputs[cache_parameter_of(self.model)] = self._cache_before_last(tokens, decoder_prefix)
                    # Only with a mask does `generate` skip the tokens that are cached.
                    inputs["decoder_attention_mask"] = torch.ones_like(inputs["decoder_input_ids"])
                return self.model.generate(tokens, **inputs, **options, **outputs_wanted)
        except Exception as error:
            raise InputError(
                f"transformers cannot generate with {type(self.model).__name__}: {cause_of(error)}; "
                "correct the model's files, or build without --task"
            ) from error

    def _greedy_options(self, prompt: Sequence[int], decoder_prefix: Sequence[int], count: int) -> dict[str, Any]:
        used_positions = 1 + len(decoder_prefix) if self.model.config.is_encoder_decoder else len(prompt)
        max_new_tokens = min(count, self.context_length - used_positions)
        return {"max_new_tokens": max_new_tokens, "do_sample": False, "num_return_sequences": 1}

    def reply(
        self, prompt: Sequence[int], *, decoder_prefix: Sequence[int] = (), count: int = NEW_TOKENS, **options: Any
    ) -> Reply:
        """Generate up to `count` tokens without beams, greedily unless the options say otherwise."""
        options = self._greedy_options(prompt, decoder_prefix, count) | {"num_beams": 1} | options
        output = self._generate(prompt, decoder_prefix, options)
        sequence = output.sequences[0].tolist()
        generated = len(output.logits)
        return Reply(
            prompt=list(prompt),
            decoder_prefix=sequence[1:-generated] if decoder_prefix else [],
            tokens=sequence[-generated:],
            logits=torch.cat(output.logits),
            filtered_logits=torch.cat(output.scores),
            options=options,
        )

    def replies(self, requests: Sequence[Mapping[str, Any]]) -> list[Reply]:
        """Return the `reply` to each set of arguments. A large model's weights are read once for all of them."""

        def reply_of(arguments: Mapping[str, Any], model: Any) -> Reply:
            return replace(self, model=model).reply(**arguments)

        with _undisturbed():  # The calls end in any order, so what they restore is not to be relied on.
            return call_together(self.model, [partial(reply_of, arguments) for arguments in requests])

    def best_beam(self, prompt: Sequence[int]) -> tuple[list[int], float, dict[str, Any]]:
        """Search with the model's own beams, and return the best one's tokens, its score, and the options."""
        options = self._greedy_options(prompt, (), NEW_TOKENS)
        output = self._generate(prompt, (), options)
        start = 1 if self.model.config.is_encoder_decoder else len(prompt)
        return output.sequences[0, start:].tolist(), float(output.sequences_scores[0]), options

    def require_same_logits(self, decoder: DecoderEntries, prompt: list[int], start_token: int) -> None:
        """Run the entries in eager PyTorch, and refuse the model unless they give the reference's logits.

        In a quantised build, a fault of theirs would later pass for rounding.
        """
        if longrope := decoder.decode.longrope:  # Crossing its switch is the engine's work, which is compared later.
            prompt = self.leave_room_for_reply(prompt, longrope.switch)
        reply = self.reply(prompt)
        try:
            problem = logits_difference(_eager_logits(decoder, reply, start_token), reply.logits)
        except Exception as error:
            problem = cause_of(error)
        if problem:
            raise InputError(
                f"{type(self.model).__name__} needs more than transformers' cache interface to generate as it does "
                f"there: {problem}; build it without --task"
            )
