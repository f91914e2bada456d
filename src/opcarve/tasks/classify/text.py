"""A classifier of texts or pairs, by the rules of transformers' pipeline, or of CrossEncoder if it was saved as one."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from opcarve.errors import InputError
from opcarve.reference.raw_samples import as_texts
from opcarve.runtime.tasks import text as text_file
from opcarve.runtime.tasks.batches import Text
from opcarve.runtime.tasks.classify import ENTRY, Classifier, as_text
from opcarve.tasks.classify.last_eos import LastEosLogits, reads_last_eos
from opcarve.tasks.classify.scores import answers_compared, labels_of, pipeline_activation
from opcarve.tasks.classify.text_references import CrossEncoderReference, PipelineReference
from opcarve.tasks.embed.stages import SETTINGS, audit_chat_template, transformer_settings
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.measures import LABEL_AGREEMENT
from opcarve.tasks.shared.sentence_reference import require_installed
from opcarve.tasks.shared.text_encoder import (
    TOO_LONG,
    UNLIKE_LENGTHS,
    TextEncoder,
    choose_lengths,
    compare_tokens,
    make_lower_case,
    token_inputs,
)
from opcarve.tasks.shared.texts import STANDARD_TEXTS, TEXTS

LOADER = "AutoModelForSequenceClassification"
_SAVED_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}
_PAIRS = {
    "a pair": (TEXTS[5], TEXTS[0]),
    "a question and its answer": ("When does the ferry leave?", TEXTS[0]),
    "a pair whose second text is empty": (TEXTS[0], ""),
}


class Logits(nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        logits: Tensor = self.model(**{name: inputs[name] for name in self.names}, return_dict=True).logits
        return logits


def _config_activation(config: Any) -> str | None:
    """Each generation of CrossEncoder saved it in another place."""
    settings = getattr(config, "sentence_transformers", None)
    saved = settings.get("activation_fn") if isinstance(settings, dict) else None
    return saved or getattr(config, "sbert_ce_default_activation_function", None)


def _is_cross_encoder(checkpoint: Checkpoint) -> bool:
    saved_as = checkpoint.read_json(SETTINGS, {}).get("model_type")
    return saved_as == "CrossEncoder" or bool(_config_activation(checkpoint.config))


def _read_cross_encoder(checkpoint: Checkpoint) -> tuple[str, int | None]:
    """Its activation, and any length that its files state. The tokenizer is made to lower the case if they say so."""
    config, settings, length = checkpoint.config, checkpoint.read_json(SETTINGS, {}), None
    saved, stages = _config_activation(config), checkpoint.read_json("modules.json")
    if stages and settings.get("model_type") == "CrossEncoder":
        if len(stages) > 1:
            checkpoint.audit.obstacle("modules.json lists stages after the transformer", "build it without --task")
        if name := settings.get("default_prompt_name"):
            checkpoint.unhonoured_key(SETTINGS, "default_prompt_name", name)
        saved = settings.get("activation_fn") or saved
        length, lower_case = transformer_settings(checkpoint, "sequence-classification", "logits", "scores")
        if lower_case:
            make_lower_case(checkpoint.tokenizer)
    else:
        audit_chat_template(checkpoint)
    if not saved:
        return "sigmoid" if config.num_labels == 1 else "none", length
    if not str(saved).startswith("torch.nn.") or saved.rpartition(".")[2] not in _SAVED_ACTIVATIONS:
        raise InputError(f"{checkpoint.label} has the activation {saved}; save it with {', '.join(_SAVED_ACTIVATIONS)}")
    return _SAVED_ACTIVATIONS[saved.rpartition(".")[2]], length


def given_texts(samples: Mapping[str, Any]) -> dict[str, Text]:
    """In a string, a tab divides a pair."""
    texts: dict[str, Text] = {}
    for label, sample in samples.items():
        is_pair = isinstance(sample, tuple | list | Mapping)
        text = sample if is_pair else as_texts({label: sample})[label]
        texts[label] = as_text(text if is_pair or "\t" not in text else text.split("\t", 1), label)
    return texts


def prepare(request: Request) -> Recipe:
    checkpoint, given = request.checkpoint, given_texts(request.samples)
    checkpoint.require_portable_tokenizer()
    is_cross_encoder, labels = _is_cross_encoder(checkpoint), labels_of(checkpoint.config)
    activation, stated_length = pipeline_activation(checkpoint.config), None
    if is_cross_encoder:
        require_installed()
        activation, stated_length = _read_cross_encoder(checkpoint)
    model = checkpoint.load_weights(LOADER).model
    model.config.use_cache = False
    lengths = choose_lengths(request, model, stated_length)
    checkpoint.audit.settle()
    names = token_inputs(model, checkpoint.tokenizer)
    module = LastEosLogits(model) if reads_last_eos(model) else Logits(model, names)
    encoder = TextEncoder(request, module.eval(), names, lengths)
    reference = (CrossEncoderReference if is_cross_encoder else PipelineReference)(checkpoint, lengths)
    texts: dict[str, Text] = {**encoder.edge_texts(), **STANDARD_TEXTS, **_PAIRS}
    if TOO_LONG in texts:
        texts["a pair that is too long"] = TEXTS[4], str(texts[TOO_LONG])
    padded: dict[str, Text] = {f"{text!r} in a padded batch": text for text in UNLIKE_LENGTHS}

    def compare(network: Classifier) -> Iterator[Comparison]:
        yield lengths.compare(reference.limit)
        yield from compare_tokens(network.batcher, texts | given, reference.inputs)
        for batch in (texts | given, padded):
            answers = network.classify(list(batch.values()), truncate=True)
            for (label, text), answer in zip(batch.items(), answers, strict=True):
                yield answers_compared(label, answer, reference.answer(text))

    return Recipe(
        entries={ENTRY: encoder.source()},
        dynamic=encoder.dynamic(ENTRY),
        entry_samples={ENTRY: [encoder.tensors(text) for text in given.values()]},
        settings={
            "labels": labels,
            "activation": activation,
            "cuts_single_texts": is_cross_encoder or request.max_length is not None,
            "text": encoder.settings() | {"drops_empty_second": not is_cross_encoder},
        },
        files={text_file.TOKENIZER_FILE: checkpoint.tokenizer_file()},
        reference=reference.name,
        compare=compare,
        measure=LABEL_AGREEMENT,
        notes=lengths.notes,
    )
