"""The runtimes that `bench` times as language models. Each generates a fixed number of tokens, greedily."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from opcarve.tasks.benchmark import Job, Session, Turn, transformers_peer

NEW_TOKENS = 64
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}


class _GenerationSession(Session):
    """This session times prefill and decode apart, as a reply of one token and the rest of a whole reply."""

    def __init__(self, reply: Callable[[str, int], str], clear_cache: Callable[[], None] = lambda: None) -> None:
        """`reply` takes a prompt and a number of tokens. `clear_cache` keeps it from reusing an earlier prefill."""
        self._reply = reply
        self._clear_cache = clear_cache

    def _timed_reply(self, prompt: str, tokens: int) -> tuple[str, float]:
        self._clear_cache()
        started = time.perf_counter()
        text = self._reply(prompt, tokens)
        return text, time.perf_counter() - started

    def first_answer(self, inputs: Sequence[str]) -> None:
        self._reply(inputs[0], 1)

    def take_turn(self, inputs: Sequence[str]) -> Turn:
        prefill_seconds = sum(self._timed_reply(prompt, 1)[1] for prompt in inputs)
        replies = [self._timed_reply(prompt, NEW_TOKENS) for prompt in inputs]
        decode_seconds = sum(seconds for _, seconds in replies) - prefill_seconds
        return Turn([text for text, _ in replies], decode_seconds, prefill_seconds / len(inputs))


def own_session(network: Any) -> Session:
    """Return the session of a loaded build."""

    def reply(prompt: str, tokens: int) -> str:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        # A reply that is made to go on soon repeats itself, where prompt lookup would flatter the build.
        return str(network.generate(prompt, **lengths, **_GREEDY, prompt_lookup_num_tokens=0))

    return _GenerationSession(reply, clear_cache=network.reset)


def _load_transformers(job: Job) -> Session:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    loader = AutoModelForSeq2SeqLM if AutoConfig.from_pretrained(job.model).is_encoder_decoder else AutoModelForCausalLM
    model = loader.from_pretrained(job.model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(job.model)

    def reply(prompt: str, tokens: int) -> str:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        sequences = model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, tokenizer=tokenizer, **_GREEDY)
        return str(tokenizer.decode(sequences[0, -tokens:], skip_special_tokens=True))

    return _GenerationSession(reply)


PEERS = {"transformers": transformers_peer(_load_transformers)}
