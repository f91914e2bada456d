"""The greedy choice of a token."""

import numpy as np

from opcarve.errors import OpcarveError
from opcarve.runtime.arrays import Array


def likeliest(logits: Array) -> Array:
    """The best token of each row. NumPy would take a NaN for the best, and so give words that mean nothing."""
    if np.isnan(logits).any():
        raise OpcarveError("the model's logits are NaN for this audio; build it with a wider --precision")
    return np.asarray(logits.argmax(axis=-1))
