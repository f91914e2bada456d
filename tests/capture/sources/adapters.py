"""Seeded adapters, as peft saves them."""

import copy

import peft
import torch


def train(model, config, folder):
    """Move every weight that training would, save the adapter, and return the adapted model, which is not merged."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, copy.deepcopy(config))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    adapted.save_pretrained(folder)
    return adapted.eval()
