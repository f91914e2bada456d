"""The recipe of a classifier of texts or pairs.

Its reference is transformers' pipeline, or sentence-transformers' CrossEncoder if it was saved as one.
That of `rank` is always the CrossEncoder.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from opcarve.errors import InputError
from opcarve.reference.raw_samples import RawSamples, as_texts
from opcarve.runtime.tasks.batches import Text
from opcarve.runtime.tasks.classify import ENTRY, Classifier, as_text
from opcarve.runtime.tasks.text import TOKENIZER_FILE
from opcarve.tasks.classify.last_eos import LastEosLogits, reads_last_eos
from opcarve.tasks.classify.ranking import TemplateError, as_pairs, compare_ranking, template_settings
from opcarve.tasks.classify.scores import compare_answers, labels_of, pipeline_activation
from opcarve.tasks.classify.text_references import CrossEncoderReference, PipelineReference
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.shared.checkpoint import CHAT_TEMPLATE, Checkpoint
from opcarve.tasks.shared.measures import LABEL_AGREEMENT
from opcarve.tasks.shared.sentence_files import (
    MODULES_FILE,
    SETTINGS_FILE,
    TransformerSettings,
    audit_chat_template,
    make_lower_case,
    read_transformer_settings,
)
from opcarve.tasks.shared.sentence_reference import require_sentence_transformers
from opcarve.tasks.shared.text_encoder import PADDED_BATCH, TOO_LONG, TextEncoder, compare_tokens, token_inputs
from opcarve.tasks.shared.text_lengths import Lengths, choose_lengths
from opcarve.tasks.shared.texts import LABELLED_TEXTS, LONG_SENTENCE, QUESTION, SENTENCE

LOADER = "AutoModelForSequenceClassification"
_ACTIVATIONS_BY_CLASS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}
_PAIRS = {
    "a pair": (QUESTION, SENTENCE),
    "a question and its answer": ("When does the ferry leave?", SENTENCE),
    "a pair whose second text is empty": (SENTENCE, ""),
}


class Logits(nn.Module):
    """The entry, which takes a padded batch of tokens and returns [texts, labels]."""

    def __init__(self, model: Any, input_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        logits: Tensor = self.model(**{name: inputs[name] for name in self.input_names}, return_dict=True).logits
        return logits


def _activation_in_config(config: Any) -> str | None:
    """Return the class path of a CrossEncoder's activation, from either place where older releases saved it."""
    settings = getattr(config, "sentence_transformers", None)
    class_path = settings.get("activation_fn") if isinstance(settings, dict) else None
    return class_path or getattr(config, "sbert_ce_default_activation_function", None)


def _is_cross_encoder(checkpoint: Checkpoint) -> bool:
    saved_as = checkpoint.read_json(SETTINGS_FILE, {}).get("model_type")
    return saved_as == "CrossEncoder" or bool(_activation_in_config(checkpoint.config))


def _activation_name(checkpoint: Checkpoint, class_path: str | None) -> str:
    """Return the runtime's name for a CrossEncoder's activation, or for its default if it saved none."""
    if not class_path:
        return "sigmoid" if checkpoint.config.num_labels == 1 else "none"
    class_name = str(class_path).rpartition(".")[2]
    if not str(class_path).startswith("torch.nn.") or class_name not in _ACTIVATIONS_BY_CLASS:
        choices = ", ".join(_ACTIVATIONS_BY_CLASS)
        raise InputError(f"{checkpoint.label} has the activation {class_path}; save it with {choices}")
    return _ACTIVATIONS_BY_CLASS[class_name]


def _read_cross_encoder(checkpoint: Checkpoint) -> tuple[str, TransformerSettings]:
    """Return a CrossEncoder's activation and the settings of its transformer, and note what is not honoured."""
    settings = checkpoint.read_json(SETTINGS_FILE, {})
    stages = checkpoint.read_json(MODULES_FILE)
    class_path = _activation_in_config(checkpoint.config)
    if not stages or settings.get("model_type") != "CrossEncoder":
        return _activation_name(checkpoint, class_path), TransformerSettings()
    if len(stages) > 1:
        checkpoint.audit.note_obstacle("modules.json lists stages after the transformer", "build it without --task")
    if prompt_name := settings.get("default_prompt_name"):
        checkpoint.note_unhonoured_key(SETTINGS_FILE, "default_prompt_name", prompt_name)
    transformer = read_transformer_settings(
        checkpoint,
        transformer_task="sequence-classification",
        model_output="logits",
        stage_output="scores",
        applies_template=True,
    )
    return _activation_name(checkpoint, settings.get("activation_fn") or class_path), transformer


def texts_and_pairs(samples: RawSamples) -> dict[str, Text]:
    """Return the user's samples as texts and pairs of texts. In a string, a tab divides a pair."""
    texts = {}
    for label, sample in samples.items():
        if not isinstance(sample, tuple | list | Mapping):
            line = as_texts({label: sample})[label]
            sample = line.split("\t", 1) if "\t" in line else line
        texts[label] = as_text(sample, label)
    return texts


def _load_cross_encoder(checkpoint: Checkpoint, lengths: Lengths) -> tuple[CrossEncoderReference, dict[str, Any]]:
    """Return the model as a CrossEncoder, and the settings by which a batcher tokenizes pairs as that does."""
    require_sentence_transformers()
    if checkpoint.audit.ignores(CHAT_TEMPLATE):
        audit_chat_template(checkpoint)
    reference = CrossEncoderReference(checkpoint, lengths)
    return reference, {"drops_empty_second": False} | template_settings(checkpoint, reference)


def _try_cross_encoder(
    checkpoint: Checkpoint, lengths: Lengths, is_required: bool
) -> tuple[CrossEncoderReference | None, dict[str, Any], str | None]:
    """Return what `_load_cross_encoder` does, and why the model cannot rank, or None if it can.

    A model that was not saved as a CrossEncoder need not work as one. A reward model's template takes only chats.
    """
    label_count = checkpoint.config.num_labels
    refusal = None if label_count == 1 else f"the model has {label_count} labels, and a reranker has one; call classify"
    if refusal and not is_required:
        return None, {}, refusal
    try:
        return *_load_cross_encoder(checkpoint, lengths), refusal
    except TemplateError as error:
        if is_required:
            checkpoint.audit.note_unhonoured(CHAT_TEMPLATE, str(error))
            checkpoint.audit.raise_if_refused()
        return None, {}, f"the model has {error}; to rank without it, build with --ignore {CHAT_TEMPLATE}"
    except InputError:
        if is_required:
            raise
        return None, {}, "sentence-transformers, which ranking is verified against, could not load the model"


def prepare(request: Request) -> Recipe:
    """Return the recipe of a classifier of texts."""
    checkpoint = request.checkpoint
    user_texts = texts_and_pairs(request.samples)
    checkpoint.require_portable_tokenizer()
    is_cross_encoder = _is_cross_encoder(checkpoint)
    if is_cross_encoder:
        require_sentence_transformers()
        activation, transformer = _read_cross_encoder(checkpoint)
    else:
        activation, transformer = pipeline_activation(checkpoint.config), TransformerSettings()
    if transformer.do_lower_case:
        make_lower_case(checkpoint.tokenizer)
    model = checkpoint.load_weights(LOADER).model
    model.config.use_cache = False
    lengths = choose_lengths(request, model, transformer.max_seq_length)
    checkpoint.audit.raise_if_refused()

    input_names = token_inputs(model, checkpoint.tokenizer)
    module = LastEosLogits(model) if reads_last_eos(model) else Logits(model, input_names)
    encoder = TextEncoder(request, module.eval(), input_names, lengths)
    cross_encoder, pair_settings, rank_refusal = _try_cross_encoder(checkpoint, lengths, is_cross_encoder)
    ranker = None if rank_refusal else cross_encoder
    ranking = {"activation": activation if is_cross_encoder else "sigmoid", "text": encoder.settings() | pair_settings}
    reference = cross_encoder if is_cross_encoder and cross_encoder else PipelineReference(checkpoint, lengths)
    text_settings = encoder.settings() | (pair_settings if is_cross_encoder else {"drops_empty_second": True})

    texts: dict[str, Text] = {**encoder.edge_texts(), **LABELLED_TEXTS, **_PAIRS}
    if TOO_LONG in texts:
        texts["a pair that is too long"] = LONG_SENTENCE, str(texts[TOO_LONG])
    texts |= user_texts
    batches: list[Mapping[str, Text]] = [texts, PADDED_BATCH]
    entry_samples = [encoder.tensors(text) for text in user_texts.values()]
    if cross_encoder and "template" in text_settings:
        batches = [as_pairs(batch, cross_encoder, lengths.max_length) for batch in batches]
        user_pairs = as_pairs(user_texts, cross_encoder, lengths.max_length).values()
        entry_samples = [encoder.as_entry_inputs(cross_encoder.model_inputs(pair)) for pair in user_pairs]

    def compare(network: Classifier) -> Iterator[Comparison]:
        yield lengths.compare(reference.limit)
        yield from compare_tokens(network.batcher, batches[0], reference.model_inputs)
        for batch in batches:
            answers = network.classify(list(batch.values()), truncate=True)
            for (label, text), answer in zip(batch.items(), answers, strict=True):
                yield compare_answers(label, answer, reference.answer(text))
        if ranker:
            yield lengths.compare(ranker.limit)
            # Only a template of its own takes `rank` to inputs that the comparisons above have not measured.
            has_own_template = "template" in pair_settings and not is_cross_encoder
            yield from compare_ranking(network, ranker, as_pairs(texts, ranker, lengths.max_length), has_own_template)

    return Recipe(
        entries={ENTRY: encoder.entry()},
        dynamic=encoder.dynamic(ENTRY),
        entry_samples={ENTRY: entry_samples},
        calibration_samples={ENTRY: encoder.calibration_samples(user_texts.values())},
        settings={
            "labels": labels_of(checkpoint.config),
            "activation": activation,
            "cuts_single_texts": is_cross_encoder or request.max_length is not None,
            "text": text_settings,
            "ranking": ranking if ranker else {"refusal": rank_refusal},
        },
        files={TOKENIZER_FILE: checkpoint.tokenizer_file()},
        reference=reference.name,
        compare=compare,
        measure=LABEL_AGREEMENT,
        notes=lengths.notes,
    )
