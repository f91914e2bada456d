"""Encoder-decoders that classify, such as BART and T5, whose head reads the decoder's state at the last end token.

Their own `forward` refuses a batch whose rows have unlike numbers of end tokens, as a text and a pair do. This reads
the same position row by row, so that any texts can share a batch.
"""

from typing import Any

import torch
from torch import Tensor, nn


def reads_last_eos(model: Any) -> bool:
    """Return whether the model is such an encoder-decoder."""
    return bool(model.config.is_encoder_decoder) and hasattr(model, "classification_head")


class LastEosLogits(nn.Module):
    """The entry of such a model, which takes a padded batch of tokens and returns [texts, labels]."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        model = self.model
        # Some families shift the tokens for the decoder in the classifier, and the others in the base model.
        shifted = {"decoder_input_ids": model._shift_right(input_ids)} if hasattr(model, "_shift_right") else {}
        hidden = model.base_model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, **shifted)[0]
        is_end = (input_ids == model.config.eos_token_id) & attention_mask.bool()
        last_end = (torch.arange(input_ids.shape[1]) * is_end).amax(1)
        logits: Tensor = model.classification_head(hidden[torch.arange(input_ids.shape[0]), last_end])
        return logits
