"""Detokenizing a reply, whole and as a stream, against transformers' `decode`."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from opcarve.runtime.tasks.generate.detokenizer import Detokenizer


def _tokenizer(pieces, decoder):
    backend = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(["<s>", *pieces])}, "<s>"))
    backend.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


_WITH_BYTES = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
TOKENIZERS = {
    "bytes": _tokenizer(["a", "Ġ", "Ã", "©", "ð", "Ł", "Ļ", "Ĥ", "aÃ", "."], decoders.ByteLevel()),
    "fallback": _tokenizer(
        ["▁a", "▁", "b", "<0x41>", "<0xC3>", "<0xA9>", "<0xFF>", "<0x20>"], decoders.Sequence(_WITH_BYTES)
    ),
    "metaspace": _tokenizer(["▁a", "▁", "n", "'", "t", "s", ".", "▁'", "ve", "▁,"], decoders.Metaspace()),
    "wordpiece": _tokenizer(["a", "##b", "'", "s", "n't", ".", "do", "not", "'s"], decoders.WordPiece()),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(tokens=st.lists(st.integers(0, 11), max_size=24), cleans=st.booleans())
def test_pieces_join_to_the_text_of_transformers(kind, tokens, cleans):
    tokenizer = TOKENIZERS[kind]
    detokenizer = Detokenizer(tokenizer.backend_tokenizer, cleans)
    expected = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=cleans)
    assert "".join(detokenizer.stream(tokens)) == detokenizer.text(tokens) == expected


def test_a_piece_comes_as_soon_as_its_character_is_whole():
    tokenizer = TOKENIZERS["bytes"]
    tokens = iter(tokenizer.convert_tokens_to_ids(["a", "ð", "Ł", "Ļ", "Ĥ", "."]))
    pieces = Detokenizer(tokenizer.backend_tokenizer, cleans_spaces=False).stream(tokens)
    assert (next(pieces), next(pieces), len(list(tokens))) == ("a", "🙂", 1)
