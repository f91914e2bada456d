"""transformers' tokenizer and `generate`, and a build held against them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcarve.capture.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of
from opcarve.runtime.tasks.generate import Generator, Prompt
from opcarve.tasks.generate.entries import Decoding
from opcarve.tasks.recipe import Comparison

NEW_TOKENS = 12
"""Of each reply that is compared."""
_LOGIT_ERROR = 1e-3
"""As a share of the largest logit. The entries are held to a tighter bound; this one finds a cache that is misread."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    prompt: list[int]
    tokens: list[int]
    logits: Tensor
    """For each token, as the model gave them."""
    scores: Tensor
    """And after the generation config's rules."""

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

    def tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return list(self.tokenizer(prompt)["input_ids"])
        return list(self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False))

    def _room(self, prompt: Sequence[int]) -> int:
        return min(NEW_TOKENS, self.context - (1 if self.model.config.is_encoder_decoder else len(prompt)))

    def reply(self, prompt: Sequence[int]) -> Reply:
        """The greedy one."""
        tokens = torch.tensor([prompt])
        try:
            with quiet_transformers():
                output = self.model.generate(
                    tokens,
                    attention_mask=torch.ones_like(tokens),
                    max_new_tokens=self._room(prompt),
                    do_sample=False,
                    return_dict_in_generate=True,
                    output_logits=True,
                    output_scores=True,
                )
        except Exception as error:
            raise InputError(
                f"transformers cannot generate with {type(self.model).__name__}: {cause_of(error)}; "
                "correct the model's files, or build without --task"
            ) from error
        written = output.sequences[0, -len(output.logits) :].tolist()
        return Reply(
            prompt=list(prompt), tokens=written, logits=torch.cat(output.logits), scores=torch.cat(output.scores)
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

    def compare_text(self, network: Generator, prompts: Mapping[str, Prompt]) -> Iterator[Comparison]:
        for label, prompt in prompts.items():
            is_equal = network.tokenize(prompt) == self.tokenize(prompt)
            yield Comparison(label=label, difference=None if is_equal else "the tokens differ", exact=True)
        seeded = np.random.default_rng(0).integers(len(self.tokenizer), size=200).tolist()
        tokens = [*seeded, *self.tokenize("Well , is n't it ? It 's so .")]
        is_equal = network.detokenize(tokens) == self.tokenizer.decode(tokens, skip_special_tokens=True)
        yield Comparison(label="seeded tokens", difference=None if is_equal else "their text differs", exact=True)

    def compare_reply(self, network: Generator, label: str, reply: Reply) -> Comparison:
        """Tokens may differ only from where rounding decides between two."""
        actual = list(network.generate_tokens(reply.prompt, max_new_tokens=self._room(reply.prompt), do_sample=False))
        difference = None
        for place, (token, expected) in enumerate(zip(actual, reply.tokens, strict=False)):
            if token != expected:
                gap = float(reply.scores[place, expected] - reply.scores[place, token])
                if not gap <= reply.allowed_error(place) / 20:
                    difference = (
                        f"the reply is {network.detokenize(actual)!r}, not {network.detokenize(reply.tokens)!r}"
                    )
                break
        else:
            difference = None if actual == reply.tokens else "the reply ends elsewhere"
        return Comparison(label=label, difference=difference)
