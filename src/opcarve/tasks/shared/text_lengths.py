"""How many tokens a model of text takes, and where its reference truncates a text."""

from dataclasses import dataclass
from typing import Any

import torch

from opcarve.errors import InputError
from opcarve.tasks.recipe import Comparison, Request, exact_comparison

DEFAULT_MAX_LENGTH = 2048
"""A build is verified at its longest text, so a model that could take far more gets this many tokens unless asked."""
_NO_LIMIT = 1_000_000
"""transformers gives a tokenizer that states no limit a huge one."""


def max_positions(model: Any) -> int | None:
    """Return the most tokens that the model has positions for, or None if its config names no limit."""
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


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """The limits, in tokens, of a build that gives one row for each text."""

    truncation_length: int | None
    """The length at which the reference truncates a text, if it does."""
    max_length: int
    """The most that the build takes."""
    set_by_user: bool
    """Whether `--max-length` set the two."""
    max_positions: int | None
    """Past this many tokens the model fails."""

    def reference_limit(self, stated_limit: int) -> int:
        """Return the limit to give the reference: its own, unless the user set another or the model would fail."""
        if self.set_by_user:
            return self.max_length
        return min(stated_limit, self.max_positions or stated_limit)

    def compare(self, reference_limit: int) -> Comparison:
        """Compare where the two sides truncate. No text could show that, if the build takes less than the model."""
        expected = reference_limit if reference_limit < _NO_LIMIT else None
        difference = f"texts are truncated at {self.truncation_length} tokens, not at {expected}"
        return exact_comparison("the longest text", expected == self.truncation_length, difference)

    @property
    def notes(self) -> list[str]:
        """The note for the build's summary, if it refuses texts that the reference takes."""
        if self.truncation_length == self.max_length:
            return []
        return [f"a text of more than {self.max_length:,} tokens is refused; --max-length sets where texts are cut"]


def choose_lengths(request: Request, model: Any, stated: int | None) -> Lengths:
    """Return a build's limits. `stated` is sentence-transformers' `max_seq_length`, which overrides the tokenizer's."""
    tokenizer = request.checkpoint.tokenizer
    least = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if stated is not None and not (isinstance(stated, int) and stated >= least):
        raise InputError(f"max_seq_length of {request.checkpoint.label} is {stated!r:.40}; make it {least} or more")
    positions = max_positions(model)
    if stated and positions and stated > positions and not _has_position_table(model):
        positions = stated  # Rotary and relative positions go on past the config's number.
    asked = request.max_length
    if asked is not None:
        if positions is not None and asked > positions:
            raise InputError(f"--max-length is {asked:,}, and the model has positions for {positions:,}; give no more")
        if asked < least:
            raise InputError(f"--max-length is {asked}, which the tokenizer's own tokens fill; give {least} or more")
        return Lengths(truncation_length=asked, max_length=asked, set_by_user=True, max_positions=positions)
    limits = [limit for limit in (stated or tokenizer.model_max_length, positions) if limit and limit < _NO_LIMIT]
    return Lengths(
        truncation_length=min(limits, default=None),
        max_length=min([*limits, DEFAULT_MAX_LENGTH]),
        set_by_user=False,
        max_positions=positions,
    )
