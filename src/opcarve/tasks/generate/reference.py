"""transformers' `generate`, with the model's own generation config, as the reference of a build."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of
from opcarve.tasks.shared.decoder_entries import Decoding
from opcarve.tasks.shared.texts import TEXTS

NEW_TOKENS = 12
"""Of each reply that is compared."""
_LOGIT_ERROR = 1e-3
"""As a share of the largest logit. The entries are held to a tighter bound; this one finds a cache that is misread."""
_LONGEST_WHOLE_PREFILL = 8192
"""The mask of a prompt that is read at once takes memory with the square of its length."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    prompt: list[int]
    said: list[int]
    """What an encoder-decoder's reply was made to begin with."""
    tokens: list[int]
    logits: Tensor
    """For each token, as the model gave them."""
    scores: Tensor
    """And after the generation config's rules."""
    options: Mapping[str, Any]

    def logit_difference(self, place: int, actual: Any) -> str | None:
        expected = self.logits[place]
        error = float((torch.as_tensor(actual) - expected)[expected.isfinite()].abs().max())
        allowed = self.allowed_error(place)
        return None if error <= allowed else f"a logit of token {place + 1} is off by {error:.2g}, not {allowed:.2g}"

    def allowed_error(self, place: int) -> float:
        return _LOGIT_ERROR * float(self.logits[place].nan_to_num(0, 0, 0).abs().max())


@dataclass(frozen=True, kw_only=True)
class Reference:
    model: Any
    tokenizer: Any
    context: int

    def long_text(self, length: int) -> list[int]:
        text = " ".join(TEXTS)
        repeats = length // len(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]) + 2
        return list(self.tokenizer(" ".join([text] * repeats), verbose=False)["input_ids"][:length])

    def fitted(self, prompt: list[int], context: int | None = None) -> list[int]:
        """As much of the prompt as leaves room for a reply."""
        room = context or self.context
        return prompt[: max(room - NEW_TOKENS, room // 2)]

    def reply(
        self, prompt: Sequence[int], *, said: Sequence[int] = (), count: int = NEW_TOKENS, **options: Any
    ) -> Reply:
        """Up to `count` tokens, greedy unless the options say otherwise. `said` begins an encoder-decoder's reply."""
        tokens = torch.tensor([prompt])
        inputs: dict[str, Any] = {"attention_mask": torch.ones_like(tokens)}
        if said:  # `generate` puts the decoder's first token before these.
            inputs["decoder_input_ids"] = torch.tensor([said])
        if len(prompt) > _LONGEST_WHOLE_PREFILL and not self.model.config.is_encoder_decoder:
            inputs["prefill_chunk_size"] = _LONGEST_WHOLE_PREFILL // 8
        taken = 1 + len(said) if self.model.config.is_encoder_decoder else len(prompt)
        options = {"max_new_tokens": min(count, self.context - taken), "do_sample": False, **options}
        wanted = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
        try:
            with quiet_transformers(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
                torch.manual_seed(0)
                output = self.model.generate(tokens, **inputs, **options, **wanted)
        except Exception as error:
            raise InputError(
                f"transformers cannot generate with {type(self.model).__name__}: {cause_of(error)}; "
                "correct the model's files, or build without --task"
            ) from error
        sequence, written = output.sequences[0].tolist(), len(output.logits)
        return Reply(
            prompt=list(prompt),
            said=sequence[1:-written] if said else [],
            tokens=sequence[-written:],
            logits=torch.cat(output.logits),
            scores=torch.cat(output.scores),
            options=options,
        )

    def require_same_logits(self, decoding: Decoding, reply: Reply, start_token: int) -> None:
        """Run the entries in eager PyTorch. In a narrow build, a fault of theirs would later pass for rounding."""
        start, source_length = reply.prompt, 0
        try:
            if "encode" in decoding.entries:
                decoding.entries["encode"].module(torch.tensor([reply.prompt]))
                start, source_length = [start_token], len(reply.prompt)
            tokens, chunk = [*start, *reply.tokens], min(decoding.settings["chunk"], 5)
            ends = [*range(chunk, len(start), chunk), *range(len(start), len(tokens))]
            decode = decoding.entries["decode"].module
            logits = [
                decode(**decoding.call(tokens[first:end], first, source_length))["logits"]
                for first, end in zip([0, *ends], ends, strict=False)
            ]
            differences = map(reply.logit_difference, range(len(reply.tokens)), logits[-len(reply.tokens) :])
            problem = next(filter(None, differences), None)
        except Exception as error:
            problem = cause_of(error)
        if problem:
            raise InputError(
                f"{type(self.model).__name__} needs more than transformers' cache interface to generate as it does "
                f"there: {problem}; build it without --task"
            )
