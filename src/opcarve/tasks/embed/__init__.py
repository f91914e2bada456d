"""`--task embed`: a transformer, its pooling and the stages after it, by the rules of sentence-transformers."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from opcarve.runtime.tasks import text as text_file
from opcarve.runtime.tasks.embed import ENTRY, Embedder
from opcarve.tasks.checkpoint import Checkpoint
from opcarve.tasks.embed.files import Stages, read_stages
from opcarve.tasks.embed.pooling import pool_batch, pool_one
from opcarve.tasks.encoder import TextEncoder, choose_lengths, make_lower_case, numbers_compared, token_inputs
from opcarve.tasks.measures import COSINE, cosine
from opcarve.tasks.recipe import Comparison, Recipe, Request
from opcarve.tasks.samples import TEXTS, texts_among

_ENCODER = "AutoModelForTextEncoding"


class Embeddings(nn.Module):
    def __init__(self, model: Any, names: list[str], stages: Stages) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.after_pooling = nn.Sequential(*stages.after_pooling)
        self.pooling, self.width = stages.pooling, stages.width

    def token_vectors(self, **inputs: Tensor | None) -> Tensor:
        vectors: Tensor = self.model(**{name: inputs[name] for name in self.names}, return_dict=True).last_hidden_state
        return vectors

    def finish(self, pooled: Tensor) -> Tensor:
        result: Tensor = self.after_pooling(pooled)[..., : self.width]
        return result

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        pooling_mask: Tensor | None = None,
    ) -> Tensor:
        vectors = self.token_vectors(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        mask = attention_mask if pooling_mask is None else attention_mask * pooling_mask
        return self.finish(pool_batch(vectors, self.pooling, mask))


def _loader(checkpoint: Checkpoint) -> str:
    """Of an encoder-decoder, the encoder alone. Saved alone, its settings no longer say what it is a part of."""
    is_part = checkpoint.config.is_encoder_decoder or checkpoint.was_saved_as(_ENCODER)
    return _ENCODER if is_part else "AutoModel"


def suits(checkpoint: Checkpoint) -> bool:
    takes_tokens = any(each.main_input_name == "input_ids" for each in checkpoint.classes_for(_loader(checkpoint)))
    return takes_tokens and hasattr(checkpoint.config, "vocab_size")


def _expected(module: Embeddings, encoder: TextEncoder, stages: Stages, prompt: str, text: str) -> Tensor:
    skipped = 0
    if prompt and not stages.pools_prompt:
        ids = encoder.tensors(prompt)["input_ids"][0].tolist()
        skipped = len(ids) - 1 if ids[-1] in encoder.tokenizer.all_special_ids else len(ids)
    vectors = module.token_vectors(**encoder.tensors(prompt + text))[0]
    return module.finish(pool_one(vectors, stages.pooling, skipped))


def prepare(request: Request) -> Recipe:
    checkpoint = request.checkpoint
    texts, stages = texts_among(request.samples), read_stages(checkpoint)
    tokenizer = checkpoint.tokenizer
    checkpoint.require_portable_tokenizer()
    if stages.lower_case:
        make_lower_case(tokenizer)
    model = checkpoint.model(_loader(checkpoint))
    model.config.use_cache = False
    names = token_inputs(model, tokenizer)
    module = Embeddings(model, names, stages).eval()
    lengths = choose_lengths(request, model, stages.max_length)
    encoder = TextEncoder(request, module, names if stages.pools_prompt else [*names, "pooling_mask"], lengths)
    texts = encoder.edge_texts() | texts

    def compare(network: Embedder) -> Iterator[Comparison]:
        yield from encoder.compare_tokens(network.batches, texts)
        for (label, text), actual in zip(texts.items(), network.embed(texts.values()), strict=True):
            expected = _expected(module, encoder, stages, stages.default_prompt, text)
            yield numbers_compared(label, actual, expected.numpy(), cosine(actual, expected.numpy()))
        for name, prompt in stages.prompts.items():
            if prompt:
                expected = _expected(module, encoder, stages, prompt, TEXTS[0])
                actual = network.embed(TEXTS[0], prompt_name=name)
                yield numbers_compared(f"the prompt {name}", actual, expected.numpy(), cosine(actual, expected.numpy()))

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
        files={text_file.FILE: checkpoint.tokenizer_file()},
        reference="the model under sentence-transformers' rules",
        compare=compare,
        measure=COSINE,
        notes=[*stages.notes, *lengths.notes],
    )
