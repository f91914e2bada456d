"""T5 as two entries. `encode` leaves what it read in the state, and `decode` attends to it a token at a time."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import T5ForConditionalGeneration

MODEL = "google-t5/t5-small"
LONGEST_SOURCE = 128
LONGEST_TARGET = 64


class Cache(nn.Module):
    """The keys and values of one attention layer."""

    def __init__(self, attention, length):
        super().__init__()
        self.attention = attention
        self.register_buffer("keys", torch.zeros(attention.n_heads, length, attention.key_value_proj_dim))
        self.register_buffer("values", torch.zeros_like(self.keys))

    def by_head(self, rows):
        return rows.unflatten(1, (self.attention.n_heads, -1)).transpose(0, 1)

    def store(self, positions, hidden):
        self.keys.index_copy_(1, positions, self.by_head(self.attention.k(hidden)))
        self.values.index_copy_(1, positions, self.by_head(self.attention.v(hidden)))

    def attend(self, hidden, mask):
        query = self.by_head(self.attention.q(hidden))
        attended = scaled_dot_product_attention(query, self.keys, self.values, mask, scale=1.0)
        return self.attention.o(attended.transpose(0, 1).flatten(1))


class Translator(nn.Module):
    """All that the two entries share."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        layers = [block.layer for block in model.decoder.block]
        self.target = nn.ModuleList(Cache(layer[0].SelfAttention, LONGEST_TARGET) for layer in layers)
        self.source = nn.ModuleList(Cache(layer[1].EncDecAttention, LONGEST_SOURCE) for layer in layers)
        self.register_buffer("source_mask", torch.ones(1, LONGEST_SOURCE, dtype=torch.bool))


class Encode(nn.Module):
    def __init__(self, translator):
        super().__init__()
        self.translator = translator

    def forward(self, tokens):
        hidden = self.translator.model.encoder(tokens[None]).last_hidden_state[0]
        for cache in self.translator.source:
            cache.store(torch.arange(tokens.shape[0]), hidden)
        self.translator.source_mask.copy_(torch.arange(LONGEST_SOURCE) < tokens.shape[0])
        return hidden


class Decode(nn.Module):
    def __init__(self, translator):
        super().__init__()
        self.translator = translator

    def forward(self, token, position):
        """The logits that follow `token`. Both inputs have one element."""
        translator, model = self.translator, self.translator.model
        bias = translator.target[0].attention.compute_bias(LONGEST_TARGET, LONGEST_TARGET)[0, :, position]
        bias = bias.masked_fill(torch.arange(LONGEST_TARGET) > position, -torch.inf)
        hidden = model.decoder.embed_tokens(token)
        for block, target, source in zip(model.decoder.block, translator.target, translator.source, strict=True):
            own, cross, feed_forward = block.layer
            normed = own.layer_norm(hidden)
            target.store(position, normed)
            hidden = hidden + target.attend(normed, bias)
            hidden = hidden + source.attend(cross.layer_norm(hidden), translator.source_mask)
            hidden = feed_forward(hidden)
        scale = model.config.d_model**-0.5 if model.config.scale_decoder_outputs else 1.0
        return model.lm_head(model.decoder.final_layer_norm(hidden) * scale)[0]


def entries_of(model):
    translator = Translator(model).eval()
    return {
        "encode": (Encode(translator), (torch.tensor([37, 629, 19, 1627, 5, 1]),)),
        "decode": (Decode(translator), (torch.tensor([644]), torch.tensor([3]))),
    }


def t5_small():
    return entries_of(T5ForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32))
