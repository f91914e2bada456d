"""Small tokenizers of each kind, with special and added tokens."""

import functools
import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

SPECIAL = ["<unk>", "<s>", "</s>"]
ADDED = ["<think>", "</think>", "é 日"]
_CHARACTERS = [*string.ascii_letters, *string.digits, *string.punctuation, *"éß日本"]
_PIECES = ["st", "op", "stop", "opera", '{"', '":', '",', '"}', "true", "null", "12", "n't", "'s", "日本"]


def _ids(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys([*SPECIAL, *tokens]))}


def _with_spaces(pieces):
    return ["▁", "▁▁", *pieces, *("▁" + piece for piece in pieces)]


def _byte_level():
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [spell.pre_tokenize_str(space + piece)[0][0] for piece in _PIECES for space in ("", " ")]
    part_of_a_character = pieces[-1][:3]
    tokenizer = Tokenizer(models.BPE(_ids([*sorted(spell.alphabet()), *pieces, part_of_a_character]), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, decoders.ByteLevel()
    return tokenizer


def _byte_fallback():
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *_with_spaces([*_CHARACTERS, *_PIECES])]
    tokenizer = Tokenizer(models.BPE(_ids(tokens), [], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _unigram():
    tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in _ids(_with_spaces([*_CHARACTERS, *_PIECES]))], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def _word_piece():
    tokens = [prefix + piece for piece in [*_CHARACTERS, *_PIECES] for prefix in ("", "##")]
    tokenizer = Tokenizer(models.WordPiece(_ids(tokens), unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def _end_of_word():
    tokens = [piece + suffix for piece in [*_CHARACTERS, *_PIECES] for suffix in ("", "</w>")]
    tokenizer = Tokenizer(models.BPE(_ids(tokens), [], unk_token="<unk>", end_of_word_suffix="</w>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.WhitespaceSplit(), decoders.BPEDecoder()
    return tokenizer


def _no_decoder():
    return Tokenizer(models.WordLevel(_ids(["abcdef", *_CHARACTERS, *_PIECES]), unk_token="<unk>"))


KINDS = {
    "byte_level": _byte_level,
    "byte_fallback": _byte_fallback,
    "unigram": _unigram,
    "word_piece": _word_piece,
    "end_of_word": _end_of_word,
    "no_decoder": _no_decoder,
}


@functools.cache
def tokenizer_of(kind):
    tokenizer = KINDS[kind]()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(ADDED)
    return tokenizer
