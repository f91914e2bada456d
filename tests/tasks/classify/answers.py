"""What the tests of classifiers share."""

import numpy as np
from PIL import Image


def picture(width, height):
    """Return seeded patches of colour."""
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (5, 4, 3), np.uint8)).resize((width, height))


def assert_same(answer, expected):
    """Assert that two answers have the same labels in the same order, with the same scores."""
    assert [item["label"] for item in answer] == [item["label"] for item in expected]
    np.testing.assert_allclose([item["score"] for item in answer], [item["score"] for item in expected], atol=1e-5)
