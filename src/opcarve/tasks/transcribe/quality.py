"""What bounds a quantised build of a speech model."""

import re
from collections.abc import Iterable

import numpy as np

from opcarve.tasks.shared.measures import Measure

FEWEST_WORDS = 100
"""In fewer words than this, one unlucky sentence would decide the rate of errors."""

TOKEN_DIVERGENCE = Measure(name="mean KL divergence", bound=0.1, bound_with_4_bits=0.6)
"""Over Whisper's tokens. Unlike a transcript, it means something for made-up speech too."""
FRAME_DIVERGENCE = Measure(name="mean KL divergence", bound=0.3, bound_with_4_bits=0.5)
"""Over a CTC model's frames. On made-up speech that is several times what it is on real speech."""


def words(text: str) -> list[str]:
    """Without capitals and punctuation, as word errors are usually counted."""
    return re.findall(r"\w+(?:'\w+)*", text.lower())


def has_words_enough(transcripts: Iterable[str]) -> bool:
    """Whether word errors can be the measure, given the reference's transcripts of the user's samples."""
    return sum(len(words(text)) for text in transcripts) >= FEWEST_WORDS


def word_errors(actual: str, expected: str) -> int:
    """The fewest words that must be replaced, added or dropped to turn one text into the other."""
    wanted = np.array(words(expected), str)
    places = np.arange(len(wanted) + 1)
    costs = places
    for word in words(actual):
        replaced_or_added = np.minimum(costs[:-1] + (wanted != word), costs[1:] + 1)
        costs = np.minimum.accumulate(np.append(costs[0] + 1, replaced_or_added) - places) + places
    return int(costs[-1])


def word_error_rate(actual: str, expected: str) -> tuple[float, int]:
    """The rate, and the words that it is over. Words where the reference has none count in full."""
    count = max(len(words(expected)), 1)
    return word_errors(actual, expected) / count, count
