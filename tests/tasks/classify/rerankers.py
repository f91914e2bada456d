"""A tiny decoder with a head of one label, whose tokenizer has a template for a query and a document."""

import numpy as np
import torch
import transformers

from tasks.generate import checkpoints

TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.role[0] }}: {{ m.content | trim }}</s>{% endfor %}<s>so? "
QUERY = " Is it late?"
DOCUMENTS = ["At six.", "", "The ferry </s> leaves", "Far too long. " * 20, "世界 🙂", "At six."]


def save(folder, template=TEMPLATE, **settings):
    sizes = checkpoints.SIZES | {"num_hidden_layers": 1, "head_dim": 8, "max_position_embeddings": 48}
    config = transformers.Qwen3Config(
        vocab_size=checkpoints.VOCABULARY, pad_token_id=0, num_labels=1, **sizes, **settings
    )
    torch.manual_seed(0)
    for part in (transformers.Qwen3ForSequenceClassification(config), checkpoints.tokenizer(template)):
        part.save_pretrained(folder)
    return folder


def assert_ranks_as(ranked, cross_encoder):
    """Assert that a ranking of `DOCUMENTS` has the CrossEncoder's scores, best first."""
    scores = [result["score"] for result in ranked]
    assert scores == sorted(scores, reverse=True)
    by_index = [result["score"] for result in sorted(ranked, key=lambda result: result["index"])]
    np.testing.assert_allclose(by_index, cross_encoder.predict([(QUERY, text) for text in DOCUMENTS]), atol=2e-5)
