"""`--task embed`: a transformer, its pooling and the stages after it, by the rules of sentence-transformers."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from opcarve.errors import listed
from opcarve.reference.raw_samples import as_pictures, as_recordings, as_texts, read_raw_samples
from opcarve.runtime.tasks import text as text_file
from opcarve.runtime.tasks.embed import ENTRY, Embedder
from opcarve.tasks.embed.pooling import pool_batch
from opcarve.tasks.embed.stages import Stages, read_stages
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.measures import COSINE, cosine
from opcarve.tasks.shared.sentence_reference import load_reference, require_installed
from opcarve.tasks.shared.text_encoder import (
    UNLIKE_LENGTHS,
    TextEncoder,
    choose_lengths,
    compare_tokens,
    make_lower_case,
    numbers_compared,
    token_inputs,
)
from opcarve.tasks.shared.texts import STANDARD_TEXTS, TEXTS
from opcarve.tasks.shared.weights import WITHOUT_TASK_HEAD, unexplained_weights

_ENCODER = "AutoModelForTextEncoding"


class Embeddings(nn.Module):
    def __init__(self, model: Any, names: list[str], stages: Stages) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.after_pooling = nn.Sequential(*stages.after_pooling)
        self.pooling, self.width = stages.pooling, stages.width

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        pooling_mask: Tensor | None = None,
    ) -> Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        vectors = self.model(**{name: inputs[name] for name in self.names}, return_dict=True).last_hidden_state
        mask = attention_mask if pooling_mask is None else attention_mask * pooling_mask
        embeddings: Tensor = self.after_pooling(pool_batch(vectors, self.pooling, mask))
        return embeddings[..., : self.width]


def _loader(checkpoint: Checkpoint) -> str:
    """Of an encoder-decoder, the encoder alone. Saved alone, its settings no longer say what it is a part of."""
    is_part = checkpoint.config.is_encoder_decoder or checkpoint.was_saved_as(_ENCODER)
    return _ENCODER if is_part else "AutoModel"


def suits(checkpoint: Checkpoint) -> bool:
    takes_tokens = any(each.main_input_name == "input_ids" for each in checkpoint.classes_for(_loader(checkpoint)))
    return takes_tokens and hasattr(checkpoint.config, "vocab_size")


def _load(checkpoint: Checkpoint) -> Any:
    """The bare model. Weights beside it that nothing explains are a head, such as ColBERT's projection."""
    loaded = checkpoint.load_weights(_loader(checkpoint))
    if not checkpoint.has_file("modules.json"):
        classes = [model_class for auto in WITHOUT_TASK_HEAD for model_class in checkpoint.classes_for(auto)]
        classes += filter(None, [checkpoint.saved_class])
        if head := unexplained_weights(checkpoint.config, loaded.unexpected, classes):
            checkpoint.audit.unhonoured("head", f"the head with the weights {listed(head)}")
    loaded.model.config.use_cache = False
    return loaded.model


def _compare(
    network: Embedder, reference: Any, texts: Mapping[str, str], prompt_name: str | None = None
) -> Iterator[Comparison]:
    """The build gets the texts together, and the reference each one alone."""
    answers = network.embed(texts.values(), prompt_name=prompt_name)
    for (label, text), actual in zip(texts.items(), answers, strict=True):
        expected = reference.encode(text, prompt_name=prompt_name, show_progress_bar=False)
        if actual.shape == expected.shape:
            yield numbers_compared(label, actual, expected, cosine(actual, expected))
        else:
            yield Comparison(label=label, difference=f"the width is {len(actual)}, not {len(expected)}", exact=True)


def prepare(request: Request) -> Recipe:
    checkpoint = request.checkpoint
    require_installed()
    texts, stages = STANDARD_TEXTS | as_texts(request.samples), read_stages(checkpoint)
    tokenizer = checkpoint.tokenizer
    checkpoint.require_portable_tokenizer()
    if stages.lower_case:
        make_lower_case(tokenizer)
    model = _load(checkpoint)
    lengths = choose_lengths(request, model, stages.max_length)
    checkpoint.audit.settle()
    names = token_inputs(model, tokenizer)
    module = Embeddings(model, names, stages).eval()
    encoder = TextEncoder(request, module, names if stages.pools_prompt else [*names, "pooling_mask"], lengths)
    reference = load_reference(checkpoint, "SentenceTransformer", lengths)
    texts = encoder.edge_texts(stages.default_prompt) | texts

    def compare(network: Embedder) -> Iterator[Comparison]:
        yield lengths.compare(reference.max_seq_length)
        yield from compare_tokens(network.batcher, texts, lambda text: reference.preprocess([text]))
        yield from _compare(network, reference, texts)
        yield from _compare(network, reference, {f"{text!r} in a padded batch": text for text in UNLIKE_LENGTHS})
        for name in (name for name, prompt in reference.prompts.items() if prompt):
            yield from _compare(network, reference, {f"the prompt {name}": TEXTS[0]}, prompt_name=name)

    return Recipe(
        entries={ENTRY: encoder.source()},
        dynamic=encoder.dynamic(ENTRY),
        entry_samples={ENTRY: [encoder.tensors(stages.default_prompt + text) for text in request.samples.values()]},
        settings={
            "width": encoder.width,
            "prompts": stages.prompts,
            "default_prompt": stages.default_prompt,
            "special_ids": sorted(set(tokenizer.all_special_ids)),
            "text": encoder.settings(),
        },
        files={text_file.TOKENIZER_FILE: checkpoint.tokenizer_file()},
        reference="sentence-transformers",
        compare=compare,
        measure=COSINE,
        notes=[*stages.notes, *lengths.notes],
    )
