"""The bytes of each token, against transformers' `StopStringCriteria`."""

import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from opcarve.runtime.tasks.generate.token_texts import token_texts
from runtime.tasks.generate.vocabularies import KINDS, tokenizer_of


def _wrapped(kind):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer_of(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_every_token_has_the_text_that_transformers_matches(kind):
    tokenizer = _wrapped(kind)
    criteria = transformers.StopStringCriteria(tokenizer, "stop")
    texts, ids = criteria.clean_tokenizer_vocab(
        tokenizer, stop_string_matching_mode=criteria._stop_string_matching_mode
    )
    expected = {index: text.encode() if isinstance(text, str) else text for index, text in zip(ids, texts, strict=True)}
    assert dict(enumerate(token_texts(tokenizer_of(kind)))) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_match_that_ends_in_the_last_token_is_where_transformers_stops(kind):
    texts, generator, outcomes = token_texts(tokenizer_of(kind)), random.Random(0), set()
    for stop in ["stop", "p s", "日本", "é", "</s>"]:
        criteria = transformers.StopStringCriteria(_wrapped(kind), stop)
        related = [index for index, text in enumerate(texts) if text.strip() in stop.encode() or b"op" in text]
        sequences = [generator.choices(related, k=6) for _ in range(300)]
        for tokens, stops in zip(sequences, criteria(torch.tensor(sequences), None).tolist(), strict=True):
            before = b"".join(texts[token] for token in tokens[:-1])
            earliest_start = max(0, len(before) - len(stop.encode()) + 1)
            assert stops == (stop.encode() in (before + texts[tokens[-1]])[earliest_start:])
            outcomes.add(stops)
    assert outcomes == {True, False}


def test_a_vocabulary_may_lack_ids_and_the_latin_letters():
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "▁да": 1, "нет": 3}, unk_token="<unk>"))
    tokenizer.decoder = decoders.Metaspace()
    assert token_texts(tokenizer) == [b"<unk>", " да".encode(), b"", "нет".encode()]
