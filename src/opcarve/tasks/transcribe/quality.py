"""What bounds a quantised build of a speech model: word errors on enough real speech, and otherwise its logits."""

from collections.abc import Sequence

from opcarve.tasks.shared.measures import Measure
from opcarve.tasks.shared.word_errors import word_count, word_error_rate

MIN_WORDS = 100
"""In fewer words than this, one unlucky sentence would decide the word error rate."""

WORD_ERRORS = Measure(name="word error rate", bound=0.15, bound_with_4_bits=0.3)
TOKEN_DIVERGENCE = Measure(name="mean KL divergence", bound=0.1, bound_with_4_bits=0.6)
"""This is over Whisper's tokens. Unlike a transcript, it means something for synthetic speech too."""
FRAME_DIVERGENCE = Measure(name="mean KL divergence", bound=0.3, bound_with_4_bits=0.5)
"""This is over a CTC model's frames. On synthetic speech it is several times what it is on real speech."""


def has_enough_words(transcripts: Sequence[str]) -> bool:
    """Return whether word errors can be the measure, given the reference's transcripts of the user's samples."""
    return word_count(transcripts) >= MIN_WORDS


def weighted_word_errors(actual: str, expected: str) -> tuple[float, int]:
    """Return one transcript's word error rate, and the number of words that it is over."""
    return word_error_rate([actual], [expected]), max(word_count([expected]), 1)
