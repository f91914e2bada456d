"""A pretrained embedder against sentence-transformers, on other texts than its build was verified on."""

import numpy as np
from sentence_transformers import SentenceTransformer

import opcarve

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "A man is playing a guitar.",
    "Someone strums an instrument.",
    "The interest rate rose by half a point.",
    "naïve café – 東京 🚀",
    "The harbour master kept a list of every boat that had ever come in after dark. " * 30,
]


def test_embeddings_equal_the_reference(tmp_path):
    assert opcarve.build(f"hf:{NAME}", task="auto", out=tmp_path).verification.task.task == "embed"
    embeddings = opcarve.load(tmp_path).embed(TEXTS)
    np.testing.assert_allclose(embeddings, SentenceTransformer(NAME).encode(TEXTS), atol=1e-5)
    guitar, instrument, interest_rate = embeddings[:3]
    assert guitar @ instrument > guitar @ interest_rate + 0.3
