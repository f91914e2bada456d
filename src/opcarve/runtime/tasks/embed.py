"""The runtime of `--task embed`: texts to embeddings."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...common.task_registry import TEXT
from ...errors import InputError
from ..arrays import Array
from .base import Listener, Progress, TaskNetwork
from .batches import MAX_GROUP_TEXTS, TextBatcher, as_list
from .rows import RowMapper, Vector
from .text import checked_text

ENTRY = "embeddings"


class Embedder(TaskNetwork):
    """A loaded build that embeds texts as sentence-transformers does."""

    task = "embed"
    output_name = "embeddings"

    def set_up(self) -> None:
        self.width: int = self.settings["width"]
        self.prompts: dict[str, str] = self.settings["prompts"]
        """The model's own prompts, by name."""
        self._default_prompt: str = self.settings["default_prompt"]
        self._special_ids = set(self.settings["special_ids"])
        self.batcher = TextBatcher(self, self.entries[ENTRY], self.settings["text"])

    @classmethod
    def required_packages(cls, settings: Mapping[str, Any]) -> list[str]:
        return ["tokenizers"]

    def choose_prompt(self, prompt: str | None, name: str | None) -> str:
        """Return the text that goes before each text, given the `prompt` and `prompt_name` of `embed`."""
        if name is None:
            return self._default_prompt if prompt is None else checked_text(prompt, "the prompt")
        if prompt is not None:
            raise InputError("both a prompt and a prompt's name were given; give one of the two")
        if not isinstance(name, str) or name not in self.prompts:
            raise InputError(f"the model has no prompt named {name!r}; choose from {', '.join(self.prompts)}")
        return self.prompts[name]

    def prompt_length(self, prompt: str) -> int:
        """Return the prompt's tokens, counting those that the tokenizer puts before a text but not the one after."""
        ids = self.batcher.tokenizer.encode(prompt).ids if prompt else []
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
        """Return float32 [texts, width], or [width] for one string. A text past the model's length is truncated.

        `prompt` goes before each text; `prompt_name` chooses one of the model's `prompts`. With `normalize` each
        embedding has length 1, whether or not the model sees to that. `progress(done, total)` is called as it goes.
        """
        items, is_single = as_list(texts, lambda value: isinstance(value, str), "texts")
        prompt = self.choose_prompt(prompt, prompt_name)
        checked = [checked_text(text, f"text {index}") for index, text in enumerate(items)]
        embeddings = self.batcher.run(
            (prompt + text for text in checked),
            (len(checked), self.width),
            truncate=True,
            unpooled=self.prompt_length(prompt),
            progress=progress,
        )
        if normalize:
            embeddings /= np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-12)
        return np.asarray(embeddings[0]) if is_single else embeddings

    def run_from_flags(self, listener: Listener, *, text: list[str], **flags: Any) -> list[Any]:
        return list(self.embed(text, progress=listener.progress, **flags).tolist())

    def row_mapper(self, **flags: Any) -> RowMapper:
        self.embed([], **flags)  # This refuses a bad prompt.
        return RowMapper(
            inputs=(TEXT,),
            columns={"embedding": Vector(self.width)},
            answer=lambda texts: [self.embed(texts, **flags)],
            batch_rows=MAX_GROUP_TEXTS,
        )
