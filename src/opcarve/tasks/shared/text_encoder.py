"""A model that gives one row for each text of a batch, as an entry, and the comparisons that such models share."""

import inspect
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from opcarve.capture.eager.model import EagerModel
from opcarve.errors import InputError, cause_of
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.batches import Text, TextBatcher
from opcarve.tasks.recipe import Comparison, Request, exact_comparison
from opcarve.tasks.shared.text_lengths import Lengths
from opcarve.tasks.shared.texts import ODD_SPACING, SENTENCE, TEXTS, WORD, calibration_passages

PADDED_BATCH = {f"{text!r} in a padded batch": text for text in ("Yes, it is", "No, no", "Yes")}
"""These texts are near enough in length to share a batch, in which two of them are padded."""
TOO_LONG = "a text that is too long"
"""The label of that one of `TextEncoder.edge_texts`."""
MAX_ROWS = 64
_MAX_CALIBRATED_USER_TEXTS = 48
_TOLERANCE = 2e-4
_BATCHING_TOLERANCE = 2e-5
_MIN_TOKENS_IN_TEXTS = 50
"""Any tokenizer makes at least this many tokens of the standard texts."""


def token_inputs(model: Any, tokenizer: Any) -> list[str]:
    """Return the names of those of the tokenizer's outputs that the model is given."""
    parameters = inspect.signature(model.forward).parameters
    names = ["input_ids"]
    if "attention_mask" in parameters:
        names.append("attention_mask")
    if "token_type_ids" in parameters and "token_type_ids" in tokenizer.model_input_names:
        names.append("token_type_ids")
    return names


class TextEncoder:
    """A text encoder describes one entry: its example inputs, its dynamic axes, and the settings of `TextBatcher`.

    Its module takes the tensors that `input_names` lists, each [texts, tokens], and returns [texts, width]. Whether it
    can take batches, and padded ones, is found by trying.
    """

    def __init__(self, request: Request, module: torch.nn.Module, input_names: Sequence[str], lengths: Lengths) -> None:
        checkpoint = request.checkpoint
        self._tokenizer = checkpoint.tokenizer
        self._lengths = lengths
        self._module = module
        self._may_have_4_bits = request.may_have_4_bits
        self._input_names = list(dict.fromkeys([*input_names, "attention_mask"]))
        self._vocabulary_size = getattr(checkpoint.config.get_text_config(), "vocab_size", len(self._tokenizer))
        pad_ids = (getattr(checkpoint.config, "pad_token_id", None), self._tokenizer.pad_token_id, 0)
        self._pad_id = next(pad_id for pad_id in pad_ids if pad_id is not None)
        try:
            self.width = int(module(**self.tensors(SENTENCE)).shape[1])
        except Exception as error:
            raise InputError(
                f"{checkpoint.label} does not run on its tokenizer's output: {cause_of(error)}; build it without --task"
            ) from error
        self._takes_batches = self._is_batch_invariant([SENTENCE, SENTENCE])
        self._takes_padding = self._takes_batches and self._is_batch_invariant(TEXTS)

    def tensors(self, text: Text) -> dict[str, Tensor]:
        """Return the entry's inputs for one text, as transformers' tokenizer gives them."""
        parts = [text] if isinstance(text, str) else text
        batches = [[part] for part in parts]  # In a list, an empty second text stays a text.
        encoded = self._tokenizer(*batches, truncation=True, max_length=self._lengths.max_length, return_tensors="pt")
        return self.as_entry_inputs(encoded)

    def as_entry_inputs(self, encoded: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return those of a tokenizer's tensors that the entry takes."""
        return {name: encoded.get(name, torch.ones_like(encoded["input_ids"])).long() for name in self._input_names}

    def _padded_batch(self, texts: Sequence[Text]) -> dict[str, Tensor]:
        rows = [self.tensors(text) for text in texts]
        batch = {}
        for name in self._input_names:
            padding = self._pad_id if name == "input_ids" else 0
            batch[name] = pad_sequence([row[name][0] for row in rows], batch_first=True, padding_value=padding)
        return batch

    def _is_batch_invariant(self, texts: Sequence[Text]) -> bool:
        """Return whether the texts give in one batch what each gives alone. A model that reads its padding fails."""
        alone = torch.cat([self._module(**self.tensors(text)) for text in texts])
        try:
            together = self._module(**self._padded_batch(texts))
        except ValueError:  # A decoder that has no token for padding cannot find the end of a row.
            return False
        return bool((together - alone).abs().max() <= _BATCHING_TOLERANCE * alone.abs().max())

    def entry(self) -> EagerModel:
        """Return the module with its example inputs."""
        texts = [SENTENCE, ODD_SPACING, WORD] if self._takes_batches else [SENTENCE]
        defaults = {name: 0 if name == "token_type_ids" else 1 for name in self._input_names if name != "input_ids"}
        return EagerModel(self._module, (), self._padded_batch(texts), defaults=defaults, linked=self._input_names)

    def calibration_samples(self, user_texts: Iterable[Text]) -> list[dict[str, Tensor]]:
        """Return inputs for weights of fewer than 8 bits to be rounded on: the user's texts, and the default ones."""
        if not self._may_have_4_bits:
            return []
        samples = map(self.tensors, [*islice(user_texts, _MAX_CALIBRATED_USER_TEXTS), *calibration_passages()])
        return [inputs for inputs in samples if (inputs["input_ids"] < self._vocabulary_size).all()]

    def dynamic(self, entry: str) -> dict[str, tuple[int, int]]:
        """Return the ranges of the rows and of the tokens, for an entry of this name."""
        rows = {f"{entry}.input_ids:0": (1, MAX_ROWS)} if self._takes_batches else {}
        shortest = max(1, self._tokenizer.num_special_tokens_to_add())
        return rows | {f"{entry}.input_ids:1": (shortest, self._lengths.max_length)}

    def settings(self) -> dict[str, Any]:
        """Return what `TextBatcher` reads from task.json."""
        return {
            "cut_at": self._lengths.truncation_length,
            "longest": self._lengths.max_length,
            "keep_end": self._tokenizer.truncation_side == "left",
            "most_rows": MAX_ROWS if self._takes_batches else 1,
            "pad_id": self._pad_id if self._takes_padding else None,
        }

    def edge_texts(self, prompt: str = "") -> dict[str, str]:
        """Return texts on which a saved tokenizer may differ from the loaded one, and one that fills the positions."""
        # A tokenizer may have special tokens that the model has no row for.
        special_ids = [token for token in self._tokenizer.all_special_ids if token < self._vocabulary_size]
        special_tokens = " and ".join(self._tokenizer.convert_ids_to_tokens(special_ids[:3]))
        texts = {"a text with special tokens": f"Both {special_tokens} are words"}
        if self._tokenizer.num_special_tokens_to_add():
            texts["the empty text"] = ""
        max_length = self._lengths.max_length
        too_long = " ".join(TEXTS * (max_length // _MIN_TOKENS_IN_TEXTS + 1))
        if self._lengths.truncation_length == max_length:
            return texts | {TOO_LONG: too_long}

        def token_count(characters: int) -> int:
            return len(self._tokenizer(prompt + too_long[:characters], verbose=False)["input_ids"])

        most_characters = bisect_right(range(len(too_long)), max_length, key=token_count) - 1
        return texts | {"the longest text": too_long[:most_characters]}


def compare_tokens(
    batcher: TextBatcher, texts: Mapping[str, Text], reference_inputs: Callable[[Any], Mapping[str, Any]]
) -> Iterator[Comparison]:
    """Compare the build's tokens of each text with the model inputs that the reference makes of it."""
    for (label, text), tokens in zip(texts.items(), batcher.tokenize(texts.values()), strict=True):
        actual = {"input_ids": tokens.ids, "token_type_ids": tokens.types}
        expected = reference_inputs(text)
        is_equal = all(np.array_equal(actual[name], expected[name][0]) for name in actual if name in expected)
        yield exact_comparison(label, is_equal, "the tokens differ")


def compare_values(label: str, actual: Array, expected: Array, figure: float) -> Comparison:
    """Compare an embedding or scores. The tolerance is absolute, or relative to the largest value if that is over 1."""
    error = float(np.abs(actual - expected).max())
    allowed = _TOLERANCE * max(1.0, float(np.abs(expected).max()))
    difference = None if error <= allowed else f"a value is off by {error:.2g}, where {allowed:.2g} is allowed"
    return Comparison(label=label, difference=difference, error=error, figure=figure)
