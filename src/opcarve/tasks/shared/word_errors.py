"""The word error rate, counted without regard to case or punctuation. This module imports only NumPy."""

import re
from collections.abc import Sequence

import numpy as np


def words(text: str) -> list[str]:
    """Return the text's words in lower case. An apostrophe inside a word is part of it."""
    return re.findall(r"\w+(?:'\w+)*", text.lower())


def word_errors(actual: str, expected: str) -> int:
    """Return the fewest words that must be replaced, added or dropped to turn one text into the other."""
    expected_words = np.array(words(expected), str)
    columns = np.arange(len(expected_words) + 1)
    costs = columns
    for word in words(actual):  # Each pass computes one row of the table of edit distances.
        replaced_or_added = np.minimum(costs[:-1] + (expected_words != word), costs[1:] + 1)
        row = np.append(costs[0] + 1, replaced_or_added)
        costs = np.minimum.accumulate(row - columns) + columns  # A dropped word costs 1 more than the cell before.
    return int(costs[-1])


def word_count(texts: Sequence[str]) -> int:
    """Return the number of words in all the texts."""
    return sum(len(words(text)) for text in texts)


def word_error_rate(actual: Sequence[str], expected: Sequence[str]) -> float:
    """Return the errors in all the texts, over the reference's words. Where it has none, each error counts in full."""
    return sum(map(word_errors, actual, expected)) / max(word_count(expected), 1)
