"""Tiny seeded models, each saved with its tokenizer or processor as a Hugging Face folder."""

import json
import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

MAX_LENGTH = 24
RATE = 16_000
_SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}


def _saved(folder, model_class, config, *processors):
    torch.manual_seed(0)
    for part in (model_class(config), *processors):
        part.save_pretrained(folder)
    return folder


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def bert(folder, model_class=transformers.BertModel, **settings):
    letters = string.ascii_letters + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,:?世", *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.BertTokenizer(vocabulary, do_lower_case=False, model_max_length=MAX_LENGTH)
    settings = {**_SMALL, "max_position_embeddings": 40, "initializer_range": 0.2, **settings}
    return _saved(folder, model_class, transformers.BertConfig(vocab_size=len(pieces), **settings), tokenizer)


def resnet(folder, processor):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=5)
    return _saved(folder, transformers.ResNetForImageClassification, config, processor)


def wav2vec2(folder):
    pieces = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    write_json(folder / "vocab.json", {piece: index for index, piece in enumerate(pieces)})
    convolutions = {"conv_dim": [16, 16], "conv_stride": [40, 8], "conv_kernel": [80, 9], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(
        vocab_size=len(pieces), num_conv_pos_embedding_groups=2, initializer_range=0.3, **convolutions, **_SMALL
    )
    processors = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json"), transformers.Wav2Vec2FeatureExtractor()
    return _saved(folder, transformers.Wav2Vec2ForCTC, config, *processors)


def whisper(folder, **generation):
    """Save a Whisper whose window is one second long."""
    letters = [letter for letter in sorted(ByteLevel.alphabet()) if letter in string.ascii_lowercase + "Ġ"]
    names = "endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe", "startofprev", "notimestamps"
    special = [f"<|{name}|>" for name in names]
    ids = {piece: index for index, piece in enumerate(letters + special)}
    tokenizer = transformers.WhisperTokenizer(ids, [], extra_special_tokens=special[1:])
    end = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["<|endoftext|>"])
    tokens = {
        **end,
        "decoder_start_token_id": ids["<|startoftranscript|>"],
        "begin_suppress_tokens": [end["eos_token_id"]],
    }
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        vocab_size=len(ids) + 51,
        d_model=32,
        max_source_positions=50,
        max_target_positions=20,
        init_std=0.4,
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **tokens,
    )
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    _saved(folder, transformers.WhisperForConditionalGeneration, config, tokenizer, extractor)
    settings = {
        "is_multilingual": True,
        "lang_to_id": {token: ids[token] for token in special[2:5]},
        "task_to_id": {name: ids[f"<|{name}|>"] for name in ("translate", "transcribe")},
        "forced_decoder_ids": [[1, None], [2, ids["<|transcribe|>"]]],
        "no_timestamps_token_id": ids["<|notimestamps|>"],
        "max_initial_timestamp_index": 10,
        # With the first timestamps, transformers would decode one window again and again.
        "suppress_tokens": [3, *(ids[token] for token in special[1:-1]), *range(len(ids), len(ids) + 8)],
        "max_length": 20,
    }
    write_json(folder / "generation_config.json", tokens | settings | generation)
    return folder
