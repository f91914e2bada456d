"""The recipe of an embedder: a transformer, its pooling, and the stages after that."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from opcarve.errors import listed
from opcarve.reference.raw_samples import as_texts
from opcarve.runtime.tasks.embed import ENTRY, Embedder
from opcarve.runtime.tasks.text import TOKENIZER_FILE
from opcarve.tasks.embed.pooling import pool_batch
from opcarve.tasks.embed.stages import Stages, read_stages
from opcarve.tasks.recipe import Comparison, Fit, Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.measures import COSINE, cosine
from opcarve.tasks.shared.sentence_files import MODULES_FILE, make_lower_case
from opcarve.tasks.shared.sentence_reference import load_reference, require_sentence_transformers
from opcarve.tasks.shared.text_encoder import PADDED_BATCH, TextEncoder, compare_tokens, compare_values, token_inputs
from opcarve.tasks.shared.text_lengths import choose_lengths
from opcarve.tasks.shared.texts import LABELLED_TEXTS, SENTENCE
from opcarve.tasks.shared.weights import HEADLESS_AUTO_CLASSES, unexplained_weights

_ENCODER_LOADER = "AutoModelForTextEncoding"
_HEAD = "head"
"""The name by which `--ignore` drops a model's head."""


class Embeddings(nn.Module):
    """The entry, which takes a padded batch of tokens and returns [texts, width]."""

    def __init__(self, model: Any, input_names: list[str], stages: Stages) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.pooling = stages.pooling
        self.after_pooling = nn.Sequential(*stages.after_pooling)
        self.width = stages.width

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        pooling_mask: Tensor | None = None,
    ) -> Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        vectors = self.model(**{name: inputs[name] for name in self.input_names}, return_dict=True).last_hidden_state
        mask = attention_mask if pooling_mask is None else attention_mask * pooling_mask
        embeddings: Tensor = self.after_pooling(pool_batch(vectors, self.pooling, mask))
        return embeddings[..., : self.width]


def _loader(checkpoint: Checkpoint) -> str:
    """Return the auto class that loads the bare model, or only the encoder of an encoder-decoder.

    An encoder that was saved alone has a config that no longer says what it was a part of.
    """
    is_encoder = checkpoint.config.is_encoder_decoder or checkpoint.was_saved_as(_ENCODER_LOADER)
    return _ENCODER_LOADER if is_encoder else "AutoModel"


def fit(checkpoint: Checkpoint) -> Fit:
    """Return how well the model suits the task. Any model of tokens can embed, but few are meant to."""
    classes = checkpoint.classes_for(_loader(checkpoint))
    takes_tokens = any(model_class.main_input_name == "input_ids" for model_class in classes)
    if not takes_tokens or not hasattr(checkpoint.config, "vocab_size"):
        return Fit.NONE
    return Fit.DECLARED if checkpoint.has_file(MODULES_FILE) else Fit.FALLBACK


def _audit_saved_head(checkpoint: Checkpoint) -> None:
    """Note a head that the model was saved with, so that `--task auto` does not make an embedder of a tagger."""
    if checkpoint.has_file(MODULES_FILE) or checkpoint.saved_class is None:
        return
    if not checkpoint.was_saved_as(*HEADLESS_AUTO_CLASSES):
        head = f"the head of {checkpoint.saved_class.__name__}, which no task has and embedding would drop,"
        checkpoint.audit.note_unhonoured(_HEAD, head)


def _load_bare_model(checkpoint: Checkpoint) -> Any:
    """Load the model without a head. Weights that nothing explains are one, such as ColBERT's projection."""
    loaded = checkpoint.load_weights(_loader(checkpoint))
    if not checkpoint.has_file(MODULES_FILE):
        classes = [model_class for auto in HEADLESS_AUTO_CLASSES for model_class in checkpoint.classes_for(auto)]
        if checkpoint.saved_class is not None:
            classes.append(checkpoint.saved_class)
        if head := unexplained_weights(checkpoint.config, loaded.unexpected, classes):
            checkpoint.audit.note_unhonoured(_HEAD, f"the head with the weights {listed(head)}")
    loaded.model.config.use_cache = False
    return loaded.model


def _compare_embeddings(
    network: Embedder, reference: Any, texts: Mapping[str, str], prompt_name: str | None = None
) -> Iterator[Comparison]:
    """Compare the embeddings of texts, which the build gets together and the reference one at a time."""
    embeddings = network.embed(texts.values(), prompt_name=prompt_name)
    for (label, text), actual in zip(texts.items(), embeddings, strict=True):
        expected = reference.encode(text, prompt_name=prompt_name, show_progress_bar=False)
        if actual.shape == expected.shape:
            yield compare_values(label, actual, expected, cosine(actual, expected))
        else:
            yield Comparison(label=label, difference=f"the width is {len(actual)}, not {len(expected)}", exact=True)


def prepare(request: Request) -> Recipe:
    """Return the recipe of an embedder, whose reference is a `SentenceTransformer` of the same files."""
    checkpoint = request.checkpoint
    if request.is_auto:
        _audit_saved_head(checkpoint)
    require_sentence_transformers()
    user_texts = as_texts(request.samples)
    stages = read_stages(checkpoint)
    tokenizer = checkpoint.tokenizer
    checkpoint.require_portable_tokenizer()
    if stages.transformer.do_lower_case:
        make_lower_case(tokenizer)
    model = _load_bare_model(checkpoint)
    lengths = choose_lengths(request, model, stages.transformer.max_seq_length)
    checkpoint.audit.raise_if_refused()

    model_inputs = token_inputs(model, tokenizer)
    entry_inputs = model_inputs if stages.pools_prompt else [*model_inputs, "pooling_mask"]
    encoder = TextEncoder(request, Embeddings(model, model_inputs, stages).eval(), entry_inputs, lengths)
    reference = load_reference(checkpoint, "SentenceTransformer", lengths)
    texts = encoder.edge_texts(stages.default_prompt) | LABELLED_TEXTS | user_texts

    def compare(network: Embedder) -> Iterator[Comparison]:
        yield lengths.compare(reference.max_seq_length)
        yield from compare_tokens(network.batcher, texts, lambda text: reference.preprocess([text]))
        yield from _compare_embeddings(network, reference, texts)
        yield from _compare_embeddings(network, reference, PADDED_BATCH)
        for name, prompt in reference.prompts.items():
            if prompt:
                yield from _compare_embeddings(network, reference, {f"the prompt {name}": SENTENCE}, prompt_name=name)

    return Recipe(
        entries={ENTRY: encoder.entry()},
        dynamic=encoder.dynamic(ENTRY),
        entry_samples={ENTRY: [encoder.tensors(stages.default_prompt + text) for text in user_texts.values()]},
        calibration_samples={
            ENTRY: encoder.calibration_samples(stages.default_prompt + text for text in user_texts.values())
        },
        settings={
            "width": encoder.width,
            "prompts": stages.prompts,
            "default_prompt": stages.default_prompt,
            "special_ids": sorted(set(tokenizer.all_special_ids)),
            "text": encoder.settings(),
        },
        files={TOKENIZER_FILE: checkpoint.tokenizer_file()},
        reference="sentence-transformers",
        compare=compare,
        measure=COSINE,
        notes=[*stages.notes, *lengths.notes],
    )
