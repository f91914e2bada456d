"""A classifier of texts or pairs, by the rules of transformers' pipeline, or of CrossEncoder if it was saved as one."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from opcarve.errors import InputError
from opcarve.runtime.tasks import text as text_file
from opcarve.runtime.tasks.batches import Text
from opcarve.runtime.tasks.classify import ENTRY, Classifier, as_text
from opcarve.tasks.checkpoint import Checkpoint
from opcarve.tasks.classify.scores import labels_of, pipeline_activation, scores_compared
from opcarve.tasks.embed.files import SETTINGS, transformer_settings
from opcarve.tasks.encoder import TextEncoder, choose_lengths, make_lower_case, token_inputs
from opcarve.tasks.measures import LABEL_AGREEMENT
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.samples import TEXTS, only_texts, texts_among

_SAVED_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}


class Logits(nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        logits: Tensor = self.model(**{name: inputs[name] for name in self.names}, return_dict=True).logits
        return logits


def _cross_encoder_activation(checkpoint: Checkpoint) -> str | None:
    """None if the model was not saved as a CrossEncoder. Each generation of that saved it in another place."""
    config, settings = checkpoint.config, checkpoint.read_json(SETTINGS, {})
    saved = (
        settings.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if not saved and settings.get("model_type") != "CrossEncoder":
        return None
    if len(checkpoint.read_json("modules.json", [])) > 1 or settings.get("default_prompt_name"):
        raise InputError(
            f"{checkpoint.label} has further stages or a default prompt, which --task classify does not reproduce; "
            "build it without --task"
        )
    if not saved:
        return "sigmoid" if config.num_labels == 1 else "none"
    if not saved.startswith("torch.nn.") or saved.rpartition(".")[2] not in _SAVED_ACTIVATIONS:
        raise InputError(f"{checkpoint.label} has the activation {saved}; save it with {', '.join(_SAVED_ACTIVATIONS)}")
    return _SAVED_ACTIVATIONS[saved.rpartition(".")[2]]


def given_texts(samples: Mapping[str, Any]) -> dict[str, Text]:
    """In a string, a tab divides a pair."""
    texts: dict[str, Text] = {}
    for label, sample in samples.items():
        is_pair = isinstance(sample, tuple | list | Mapping)
        text = sample if is_pair else only_texts({label: sample})[label]
        texts[label] = as_text(text if is_pair or "\t" not in text else text.split("\t", 1), label)
    return texts


def prepare(request: Request) -> Recipe:
    checkpoint, given = request.checkpoint, given_texts(request.samples)
    checkpoint.require_portable_tokenizer()
    saved_activation, stated_length = _cross_encoder_activation(checkpoint), None
    if saved_activation:
        stated_length, lower_case = transformer_settings(checkpoint, "sequence-classification", "logits", "scores")
        if lower_case:
            make_lower_case(checkpoint.tokenizer)
    activation, labels = saved_activation or pipeline_activation(checkpoint.config), labels_of(checkpoint.config)
    model = checkpoint.model()
    model.config.use_cache = False
    names = token_inputs(model, checkpoint.tokenizer)
    module = Logits(model, names).eval()
    encoder = TextEncoder(request, module, names, choose_lengths(request, model, stated_length))
    texts: dict[str, Text] = {**encoder.edge_texts(), "a pair": (TEXTS[5], TEXTS[0])}
    if long := texts.get("a text that is too long"):
        texts["a pair that is too long"] = TEXTS[4], str(long)
    texts |= {**texts_among({}), **given}

    def compare(network: Classifier) -> Iterator[Comparison]:
        yield from encoder.compare_tokens(network.batches, texts)
        answers = network.classify(list(texts.values()), truncate=True)
        for (label, text), answer in zip(texts.items(), answers, strict=True):
            yield scores_compared(label, answer, module(**encoder.tensors(text))[0], labels, activation)

    return Recipe(
        entries={ENTRY: encoder.source()},
        dynamic=encoder.dynamic(ENTRY),
        entry_samples={ENTRY: [encoder.tensors(text) for text in given.values()]},
        settings={
            "labels": labels,
            "activation": activation,
            "cuts_single_texts": saved_activation is not None or request.max_length is not None,
            "text": encoder.settings(),
        },
        files={text_file.FILE: checkpoint.tokenizer_file()},
        reference="the model under CrossEncoder's rules" if saved_activation else "transformers",
        compare=compare,
        measure=LABEL_AGREEMENT,
        notes=encoder.lengths.notes,
    )
