"""Texts to embeddings."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.base import Listener, Progress, TaskNetwork
from opcarve.runtime.tasks.batches import TextBatches, as_list
from opcarve.runtime.tasks.text import checked_text

ENTRY = "embeddings"


class Embedder(TaskNetwork):
    task = "embed"

    def set_up(self) -> None:
        self.width: int = self.settings["width"]
        self.prompts: dict[str, str] = self.settings["prompts"]
        """The model's own prompts, by name."""
        self._default_prompt: str = self.settings["default_prompt"]
        self._special_ids = set(self.settings["special_ids"])
        self.batches = TextBatches(self, self.entries[ENTRY], self.settings["text"])

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if name is None:
            return self._default_prompt if prompt is None else checked_text(prompt, "the prompt")
        if prompt is not None:
            raise InputError("both a prompt and a prompt's name were given; give one of the two")
        if not isinstance(name, str) or name not in self.prompts:
            raise InputError(f"the model has no prompt named {name!r}; choose from {', '.join(self.prompts)}")
        return self.prompts[name]

    def _length_of(self, prompt: str) -> int:
        """In tokens, with those that the tokenizer puts before a text and without the one that it puts after."""
        ids = self.batches.tokenizer.encode(prompt).ids
        return len(ids) - 1 if ids and ids[-1] in self._special_ids else len(ids)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize: bool = False,
        progress: Progress | None = None,
    ) -> Array:
        """float32 [texts, width], or [width] for one string. A text past the model's length is cut.

        `prompt` goes before each text; `prompt_name` chooses one of the model's `prompts`. With `normalize` each
        embedding has length 1, whether or not the model sees to that. `progress(done, total)` is called as it goes.
        """
        items, is_single = as_list(texts, lambda each: isinstance(each, str), "texts")
        prompt = self._prompt(prompt, prompt_name)
        items = [checked_text(text, f"text {place}") for place, text in enumerate(items)]
        unpooled = self._length_of(prompt) if prompt else 0
        rows = self.batches.run(
            (prompt + text for text in items), (len(items), self.width), cut=True, unpooled=unpooled, progress=progress
        )
        if normalize:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return np.asarray(rows[0]) if is_single else rows

    def answer(self, listener: Listener, *, text: list[str], prompt_name: str | None = None) -> list[Any]:
        return list(self.embed(text, prompt_name=prompt_name, progress=listener.progress).tolist())


NETWORK = Embedder
