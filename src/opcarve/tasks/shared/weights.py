"""Which of a checkpoint's missing and unexpected weights would change an answer."""

import copy
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.capture.sources.huggingface_examples import example_inputs

HEADLESS_AUTO_CLASSES = (
    "AutoModel",
    "AutoModelForTextEncoding",
    "AutoModelForMaskedLM",
    "AutoModelForPreTraining",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
)
"""These auto classes give a bare model, or one with only the head that it was pretrained with."""


def needed_weights(model: Any, missing: Sequence[str], folder: str) -> list[str]:
    """Return those of the `missing` weights on which the model's first output depends.

    Many checkpoints lack one that it does not, such as BERT's pooler. A weight that has a gradient is needed.
    """
    parameters = {name: weight for name, weight in model.named_parameters() if name in missing}
    if not parameters:
        return list(missing)
    try:
        inputs = example_inputs(model, folder, {})
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            inputs["decoder_input_ids"] = torch.zeros(1, 2, dtype=torch.int64)
        with torch.enable_grad(), quiet_transformers():
            total = model(**inputs)[0].sum()
            gradients = torch.autograd.grad(total, list(parameters.values()), allow_unused=True)
    except Exception:  # Nothing shows that the model can do without them.
        return list(missing)
    unused = {name for name, gradient in zip(parameters, gradients, strict=True) if gradient is None}
    return [name for name in missing if name not in unused]


def unexplained_weights(config: Any, unexpected: Sequence[str], model_classes: Iterable[Any]) -> list[str]:
    """Return those of the `unexpected` weights that are in no part of any of the classes."""
    if not unexpected:
        return []
    parts: set[str] = set()
    for model_class in model_classes:
        with torch.device("meta"), quiet_transformers():
            model = model_class(copy.deepcopy(config))
        parts.update(name for module in (model, model.base_model) for name, _ in module.named_children())
    return [name for name in unexpected if name.partition(".")[0] not in parts]
