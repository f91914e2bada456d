"""What `embed` and `classify` share: a model that gives one row for each text of a batch."""

import inspect
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opcarve.capture.eager.model import EagerModel
from opcarve.errors import InputError, cause_of
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.batches import Text, TextBatcher
from opcarve.tasks.recipe import Comparison, Request
from opcarve.tasks.shared.texts import TEXTS

UNLIKE_LENGTHS = ("Yes, it is", "No, no", "Yes")
"""These are near enough in length to share a batch, in which two of them are padded."""
TOO_LONG = "a text that is too long"
MOST_ROWS = 64
DEFAULT_LONGEST = 2048
"""A build is verified at its longest text, so a model with a very long context takes this much unless asked."""
_NO_LIMIT = 1_000_000
"""transformers gives a tokenizer that states no limit a huge one."""


def model_limit(model: Any) -> int | None:
    """The most tokens that the model has positions for."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        return None
    for name, table in model.named_modules():
        # A table of positions that has a row for padding counts from the row after it.
        is_table = isinstance(table, torch.nn.Embedding) and "position" in name and table.num_embeddings == positions
        if is_table and table.padding_idx is not None:
            return int(positions - table.padding_idx - 1)
    return positions


def _has_position_table(model: Any) -> bool:
    positions = model.config.get_text_config().max_position_embeddings
    tables = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    return any(table.num_embeddings >= positions and table is not model.get_input_embeddings() for table in tables)


def token_inputs(model: Any, tokenizer: Any) -> list[str]:
    """Those of the tokenizer's outputs that the model is given."""
    taken = inspect.signature(model.forward).parameters
    optional = [name for name in ("attention_mask", "token_type_ids") if name in taken]
    return ["input_ids", *(name for name in optional if name in ("attention_mask", *tokenizer.model_input_names))]


def make_lower_case(tokenizer: Any) -> None:
    from tokenizers import normalizers

    backend = tokenizer.backend_tokenizer
    present = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *present])


def numbers_compared(label: str, actual: Array, expected: Array, figure: float) -> Comparison:
    """Equal is within 2e-4, or within that share of the largest value if it is above 1."""
    error = float(np.abs(actual - expected).max())
    allowed = 2e-4 * max(1.0, float(np.abs(expected).max()))
    difference = None if error <= allowed else f"a value is off by {error:.2g}, where {allowed:.2g} is allowed"
    return Comparison(label=label, difference=difference, error=error, figure=figure)


@dataclass(frozen=True, kw_only=True)
class Lengths:
    cut_at: int | None
    """Where the reference cuts a text."""
    longest: int
    """What the build takes."""
    is_asked: bool
    """Whether `--max-length` set them."""
    positions: int | None
    """Past this many tokens the model fails."""

    def for_reference(self, own_limit: int) -> int:
        """The reference keeps its own limit, unless the user set another or the model would fail at it."""
        return self.longest if self.is_asked else min(own_limit, self.positions or own_limit)

    def compare(self, reference_limit: int) -> Comparison:
        """No text may show this, where the build takes fewer tokens than the model."""
        theirs = reference_limit if reference_limit < _NO_LIMIT else None
        difference = None if theirs == self.cut_at else f"texts are cut at {self.cut_at} tokens, not at {theirs}"
        return Comparison(label="the longest text", difference=difference, exact=True)

    @property
    def notes(self) -> list[str]:
        if self.cut_at == self.longest:
            return []
        return [f"a text of more than {self.longest:,} tokens is refused; --max-length sets where texts are cut"]


def choose_lengths(request: Request, model: Any, stated: int | None) -> Lengths:
    """`stated` is the limit in the model's files, if it is not the tokenizer's."""
    tokenizer, possible, asked = request.checkpoint.tokenizer, model_limit(model), request.max_length
    least = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if stated is not None and not (isinstance(stated, int) and stated >= least):
        raise InputError(f"max_seq_length of {request.checkpoint.label} is {stated!r:.40}; make it {least} or more")
    if stated and possible and stated > possible and not _has_position_table(model):
        possible = stated  # Rotary and relative positions go on past the config's number.
    if asked is not None:
        if possible is not None and asked > possible:
            raise InputError(f"--max-length is {asked:,}, and the model has positions for {possible:,}; give no more")
        if asked < least:
            raise InputError(f"--max-length is {asked}, which the tokenizer's own tokens fill; give {least} or more")
        return Lengths(cut_at=asked, longest=asked, is_asked=True, positions=possible)
    limits = [limit for limit in (stated or tokenizer.model_max_length, possible) if limit and limit < _NO_LIMIT]
    return Lengths(
        cut_at=min(limits, default=None), longest=min([*limits, DEFAULT_LONGEST]), is_asked=False, positions=possible
    )


class TextEncoder:
    """`module` takes the tensors that `names` lists, each [texts, tokens], and returns [texts, width]."""

    def __init__(self, request: Request, module: torch.nn.Module, names: Sequence[str], lengths: Lengths) -> None:
        self.tokenizer, self.lengths = request.checkpoint.tokenizer, lengths
        self._vocabulary = getattr(request.checkpoint.config.get_text_config(), "vocab_size", len(self.tokenizer))
        self._module, self._names = module, list(dict.fromkeys([*names, "attention_mask"]))
        padding = (getattr(request.checkpoint.config, "pad_token_id", None), self.tokenizer.pad_token_id, 0)
        self._pad_id = next(each for each in padding if each is not None)
        try:
            self.width = int(module(**self.tensors(TEXTS[0])).shape[1])
        except Exception as error:
            raise InputError(
                f"{request.checkpoint.label} does not run on its tokenizer's output: {cause_of(error)}; "
                "build it without --task"
            ) from error
        self._takes_batches = self._runs_as_alone([TEXTS[0], TEXTS[0]])
        self._takes_padding = self._takes_batches and self._runs_as_alone(TEXTS)

    def tensors(self, text: Text) -> dict[str, torch.Tensor]:
        """One text as transformers' tokenizer gives it."""
        # In lists, an empty second text stays a text.
        parts = [[each] for each in ([text] if isinstance(text, str) else text)]
        encoded = self.tokenizer(*parts, truncation=True, max_length=self.lengths.longest, return_tensors="pt")
        return {name: encoded.get(name, torch.ones_like(encoded["input_ids"])).long() for name in self._names}

    def _padded(self, texts: Sequence[Text]) -> dict[str, torch.Tensor]:
        rows = [self.tensors(text) for text in texts]
        return {
            name: torch.nn.utils.rnn.pad_sequence(
                [row[name][0] for row in rows], True, padding_value=self._pad_id if name == "input_ids" else 0
            )
            for name in self._names
        }

    def _runs_as_alone(self, texts: Sequence[Text]) -> bool:
        """Whether the texts give in one batch what each gives alone. A model that mixes in its padding does not."""
        alone = torch.cat([self._module(**self.tensors(text)) for text in texts])
        try:
            together = self._module(**self._padded(texts))
        except ValueError:  # A decoder that has no token for padding cannot find the end of a row.
            return False
        return bool((together - alone).abs().max() <= 2e-5 * alone.abs().max())

    def source(self) -> EagerModel:
        texts = [TEXTS[0], TEXTS[2], TEXTS[1]] if self._takes_batches else [TEXTS[0]]
        defaults = {name: 0 if name == "token_type_ids" else 1 for name in self._names if name != "input_ids"}
        return EagerModel(self._module, (), self._padded(texts), defaults=defaults, linked=self._names)

    def dynamic(self, entry: str) -> dict[str, tuple[int, int]]:
        rows = {f"{entry}.input_ids:0": (1, MOST_ROWS)} if self._takes_batches else {}
        shortest = max(1, self.tokenizer.num_special_tokens_to_add())
        return rows | {f"{entry}.input_ids:1": (shortest, self.lengths.longest)}

    def settings(self) -> dict[str, Any]:
        return {
            "cut_at": self.lengths.cut_at,
            "longest": self.lengths.longest,
            "keep_end": self.tokenizer.truncation_side == "left",
            "most_rows": MOST_ROWS if self._takes_batches else 1,
            "pad_id": self._pad_id if self._takes_padding else None,
        }

    def edge_texts(self, prompt: str = "") -> dict[str, str]:
        """Texts on which a saved tokenizer may differ from the loaded one, and one that reaches the last position."""
        # A tokenizer may have special tokens that the model has no row for.
        ids = [token for token in self.tokenizer.all_special_ids if token < self._vocabulary]
        special = " and ".join(self.tokenizer.convert_ids_to_tokens(ids[:3]))
        texts = {"a text with special tokens": f"Both {special} are words"}
        if self.tokenizer.num_special_tokens_to_add():
            texts["the empty text"] = ""
        longest = self.lengths.longest
        long = " ".join(TEXTS * (longest // 50 + 1))
        if self.lengths.cut_at == longest:
            return texts | {TOO_LONG: long}

        def token_count(characters: int) -> int:
            return len(self.tokenizer(prompt + long[:characters], verbose=False)["input_ids"])

        return texts | {"the longest text": long[: bisect_right(range(len(long)), longest, key=token_count) - 1]}


def compare_tokens(
    batches: TextBatcher, texts: Mapping[str, Text], reference_inputs: Callable[[Any], Mapping[str, Any]]
) -> Iterator[Comparison]:
    for (label, text), tokens in zip(texts.items(), batches.tokenize(texts.values()), strict=True):
        expected = reference_inputs(text)
        ours = {"input_ids": tokens.ids, "token_type_ids": tokens.types}
        is_equal = all(np.array_equal(ours[name], expected[name][0]) for name in ours if name in expected)
        yield Comparison(label=label, difference=None if is_equal else "the tokens differ", exact=True)
