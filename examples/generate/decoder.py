"""A language model with its key-value cache as buffers, which a build keeps for each context."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024


class LayerCache(nn.Module):
    def __init__(self, heads, size):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, heads, CONTEXT, size))
        self.register_buffer("values", torch.zeros(1, heads, CONTEXT, size))


class Window:
    """What transformers' attention asks of a cache: take the new keys and values, and give back all so far."""

    def __init__(self, layers, positions, length):
        self.layers, self.positions, self.length = layers, positions, length

    def update(self, keys, values, layer, *_, **__):
        cache = self.layers[layer]
        cache.keys.index_copy_(2, self.positions, keys)
        cache.values.index_copy_(2, self.positions, values)
        return cache.keys[:, :, : self.length], cache.values[:, :, : self.length]


class Decoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        config = model.config
        self.model = model
        self.caches = nn.ModuleList(LayerCache(config.num_key_value_heads, config.head_dim) for _ in model.model.layers)

    def forward(self, tokens, positions, visible):
        """The logits that follow `tokens`. `visible` is the attention mask of all positions so far."""
        mask = (torch.arange(visible.shape[0]) <= positions[:, None]) & visible
        window = Window(self.caches, positions, visible.shape[0])
        inputs = {"position_ids": positions[None], "attention_mask": mask[None, None], "past_key_values": window}
        return self.model.lm_head(self.model.model(tokens[None], **inputs).last_hidden_state[0, -1])


def examples():
    return torch.tensor([1, 4093, 198, 1780, 314]), torch.arange(5), torch.ones(9, dtype=torch.bool)


def smollm2():
    return Decoder(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)).eval(), examples()
