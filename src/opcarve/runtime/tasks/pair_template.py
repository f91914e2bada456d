"""A query and a document as one text, by a reranker's chat template, as sentence-transformers writes and cuts it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import InputError, first_line
from ..entry import Entry
from .base import TaskNetwork
from .batches import Text, TextBatcher, Tokens
from .templates import render_template
from .text import checked_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_ROLES = ("query", "document")


def render_pair(template: Mapping[str, Any], pair: Text) -> str:
    """Return the text of a pair, given the `template` of task.json."""
    if isinstance(pair, str):
        raise InputError("this model's template takes a query and a document; give a pair, or call `rank`")
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if template["has_parts"] else text}
        for role, text in zip(_ROLES, pair, strict=True)
    ]
    variables = {**template["special_tokens"], "messages": messages, "add_generation_prompt": False}
    try:
        text = render_template(template["source"], variables)
    except Exception as error:
        raise InputError(f"the model's chat template fails on a pair: {first_line(error)}; change its texts") from error
    return checked_text(text, "a pair in its template")


class TemplateBatcher(TextBatcher):
    """A batcher of pairs that go through a template.

    A truncated pair keeps the tokens that end the template, since the model reads its score at the last of them.
    """

    def __init__(
        self, network: TaskNetwork, entry: Entry, settings: Mapping[str, Any], tokenizer: "Tokenizer | None" = None
    ) -> None:
        super().__init__(network, entry, settings, tokenizer)
        self._template: Mapping[str, Any] = settings["template"]

    def _tokenize_group(self, texts: Sequence[Text], truncate: bool | None) -> Iterator[Tokens]:
        rendered = [render_pair(self._template, pair) for pair in texts]
        encodings = self.tokenizer.encode_batch_fast(rendered, add_special_tokens=False)
        for pair, encoding in zip(texts, encodings, strict=True):
            ids, types = encoding.ids, encoding.type_ids
            limit = self._limit_for(pair, truncate)
            if limit is not None and len(ids) >= limit:
                kept = slice(-limit, None) if self._keep_end else slice(limit)
                ending = self._template["ending"][-limit:]
                ids, types = ids[kept][: limit - len(ending)] + ending, types[kept]
            yield Tokens(ids, types)
