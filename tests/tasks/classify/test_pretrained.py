"""A pretrained reranker against its CrossEncoder, on other pairs than its build was verified on."""

import numpy as np
from sentence_transformers import CrossEncoder

import opcarve

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How long does an egg take to boil?"
DOCUMENTS = [
    "The harbour master kept a list of every boat that had ever come in after dark. " * 30,
    "A soft egg needs about six minutes in boiling water, and a hard one ten.",
    "Hens lay fewer eggs in winter.",
    "naïve café – 東京 🚀",
]


def test_scores_equal_the_reference(tmp_path):
    assert opcarve.build(f"hf:{NAME}", task="auto", max_length=128, out=tmp_path).verification.task.task == "classify"
    pairs = [(QUERY, document) for document in DOCUMENTS]
    scores = [best["score"] for (best,) in opcarve.load(tmp_path).classify(pairs)]
    np.testing.assert_allclose(scores, CrossEncoder(NAME, max_length=128).predict(pairs), atol=1e-4)
    assert np.argmax(scores) == 1
