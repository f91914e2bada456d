"""Makes the entries of a model that generates tokens, in the first form that gives the model's own logits."""

import logging
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.errors import InputError, cause_of
from opcarve.native.lowering.paged_cache import PAGE_TOKENS
from opcarve.reference.sizes import UNBOUNDED_ABOVE
from opcarve.tasks.shared.engine.attention import UnbatchableError
from opcarve.tasks.shared.engine.cache_layers import has_attention, require_known_layers
from opcarve.tasks.shared.engine.eager import MAX_ROWS, MIN_PAGES, CacheSizes, EagerSequences, Row
from opcarve.tasks.shared.engine.longrope import find_longrope
from opcarve.tasks.shared.engine.recurrent_states import RecurrentStates
from opcarve.tasks.shared.engine.step import ROW_INPUTS, Decode, Encode, Form, Probe, call_model

log = logging.getLogger(__name__)

_TRIAL_TOLERANCE = 1e-4
"""This is a share of the largest logit."""
_TRIAL_LENGTHS = (7, 4)
_TRIAL_CHUNK = 3
_FAILED_TRIAL = "its logits change when sequences share a step"
_EXAMPLE_PAGES = 3
_EXAMPLE_POSITION = 300
"""The examples reach past the kernel's first segment of keys."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """An example of what a model's encoder takes."""

    example: Tensor
    max_tokens: int | None = None
    """If the encoder takes token ids, the most of them. Otherwise its input always has the example's shape."""


@dataclass(frozen=True, kw_only=True)
class DecoderEntries:
    """The entries of a model that generates, and what the engine must know of them."""

    decode: Decode
    sizes: CacheSizes
    source: Source | None
    unbatched_cause: str | None = None
    """Why a step takes only one sequence, if it does."""
    unchunked_cause: str | None = None
    """Why a recurrent model takes only one token of a sequence in a step, if it does."""

    @property
    def context_length(self) -> int:
        return self.sizes.context_length

    @property
    def vocabulary_size(self) -> int:
        return self.decode.probe.vocabulary_size

    @property
    def is_batched(self) -> bool:
        return self.decode.form is not Form.ONE_SEQUENCE

    @property
    def max_chunk(self) -> int:
        """The most rows that one sequence may have in a step."""
        return min(MAX_ROWS, self.context_length) if self.decode.takes_chunks else 1

    @property
    def max_rows(self) -> int:
        return MAX_ROWS if self.is_batched else self.max_chunk

    @property
    def window(self) -> int:
        """The most tokens that a layer with a sliding window sees, or 0 if there is none."""
        return max((call.reach.window for call in self.decode.plan), default=0)

    @property
    def page_bytes(self) -> dict[str, int]:
        """The size of a page in each pool. The recurrent states of one sequence count as a page."""
        sizes: dict[str, int] = {}
        for pool, elements in self.decode.layout.page_elements.items():
            sizes[pool] = elements * self.sizes.dtype.itemsize
        if self.decode.states.slot_floats:
            sizes["state"] = self.decode.states.slot_floats * torch.float32.itemsize
        return sizes

    @property
    def bytes_per_token(self) -> int:
        """What each further token adds to a long sequence's cache."""
        return self.page_bytes.get("full", 0) // PAGE_TOKENS

    @property
    def settings(self) -> dict[str, Any]:
        """What the runtime reads from task.json."""
        return {"context": self.context_length, "vocabulary": self.vocabulary_size}

    @property
    def notes(self) -> list[str]:
        causes = {
            "a step takes one sequence": self.unbatched_cause,
            "prefill goes token by token": self.unchunked_cause,
        }
        return [f"{limit}, because {cause}" for limit, cause in causes.items() if cause]

    def _source_positions(self, source: Tensor) -> int:
        assert self.source
        return source.shape[1] if self.source.max_tokens else self.sizes.max_source_positions

    def sequences(self, lengths: Sequence[int], sources: Sequence[Tensor] = ()) -> EagerSequences:
        """Return empty sequences of these lengths in eager PyTorch, with their sources encoded."""
        sequences = EagerSequences(self.decode, self.sizes, lengths, list(map(self._source_positions, sources)))
        for number, source in enumerate(sources):
            Encode(self.decode)(**sequences.encode_inputs(number, source))
        return sequences

    def seeded_sequences(self, lengths: Sequence[int]) -> EagerSequences:
        """Return sequences whose caches are a few pages of random numbers."""
        source_lengths = [self._source_positions(self.source.example)] * len(lengths) if self.source else []
        return EagerSequences(self.decode, self.sizes, lengths, source_lengths, seeded_pages=_EXAMPLE_PAGES)

    def _example_rows(self) -> list[Row]:
        far = min(_EXAMPLE_POSITION, self.context_length - 1)
        places = [(0, far - 2), (0, far - 1), (0, far), (1, 0), (2, 1), (2, 2)]
        if not self.is_batched:
            places = [(0, position) for position in range(2, 2 + min(self.max_chunk, self.context_length // 2, 5))]
        elif self.max_chunk == 1:
            places = [(0, far), (1, 0), (2, 2)]
        return [Row(*place, (1 + 97 * number) % self.vocabulary_size) for number, place in enumerate(places)]

    def examples(self) -> dict[str, EagerModel]:
        """Return each entry with its example inputs."""
        rows = self._example_rows()
        sequences = self.seeded_sequences([max(row.position for row in rows) + 1] * _EXAMPLE_PAGES)
        wanted = [len(rows) - 1, 0, len(rows) // 2][: self.max_rows]
        entries = {"decode": EagerModel(self.decode.eval(), (), sequences.decode_inputs(rows, wanted))}
        if not self.source:
            return entries
        inputs = {name: value.clone() for name, value in sequences.encode_inputs(0, self.source.example).items()}
        return {"encode": EagerModel(Encode(self.decode).eval(), (), inputs), **entries}

    def dynamic(self, examples: Mapping[str, EagerModel]) -> dict[str, tuple[int, int]]:
        """Return the range of each dynamic axis of these entries."""
        max_source_tokens = self.source.max_tokens if self.source else None
        ranges = {}
        for entry, example in examples.items():
            for name in example.kwargs:
                if name in (*ROW_INPUTS, "wanted") and self.max_rows > 1:
                    ranges[f"{entry}.{name}:0"] = (1, self.max_rows)
                elif name.endswith("_pool"):
                    ranges[f"{entry}.{name}:0"] = (MIN_PAGES, UNBOUNDED_ABOVE)
                elif name == "upto":
                    ranges[f"{entry}.{name}:0"] = (1, self.context_length)
                elif name in ("source", "source_upto") and max_source_tokens:
                    ranges[f"{entry}.{name}:{int(name == 'source')}"] = (1, max_source_tokens)
        return ranges

    def eager_logits(
        self, prompts: Sequence[Sequence[int]], sources: Sequence[Tensor] = (), chunk: int = _TRIAL_CHUNK
    ) -> list[Tensor]:
        """Return the logits after every token of some prompts, which take turns in small steps of `decode`."""
        if not self.is_batched and len(prompts) > 1:
            alone = [
                self.eager_logits([prompt], sources[number : number + 1], chunk)
                for number, prompt in enumerate(prompts)
            ]
            return [logits for (logits,) in alone]
        sequences = self.sequences(list(map(len, prompts)), sources)
        logits: list[list[Tensor]] = [[] for _ in prompts]
        for rows in _steps(prompts, min(self.max_chunk, chunk)):
            result = self.decode(**sequences.decode_inputs(rows, range(len(rows))))["logits"]
            for row, row_logits in zip(rows, result, strict=True):
                logits[row.sequence].append(row_logits)
        return [torch.stack(rows) for rows in logits]


def _steps(prompts: Sequence[Sequence[int]], chunk: int) -> Iterator[list[Row]]:
    """Yield steps with a chunk of every prompt. Each prompt starts a step later, so their positions differ."""
    for step in range(len(prompts) + max(map(len, prompts))):
        rows = [
            Row(sequence, position, token)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
            if position // chunk == step - sequence
        ]
        if rows:
            yield rows


def _probe(model: Any, hidden: Tensor | None) -> Probe:
    """Fill transformers' own cache with a few tokens, to see what it keeps."""
    own_cache = DynamicCache(config=model.config) if hidden is None else DynamicCache()
    cross_cache = None if hidden is None else DynamicCache()
    cache = own_cache if cross_cache is None else EncoderDecoderCache(own_cache, cross_cache)
    try:
        logits = call_model(model, torch.arange(3)[None], cache, hidden)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{type(model).__name__} does not run with transformers' DynamicCache: {cause_of(error)}; "
            "build it without --task"
        ) from error
    require_known_layers(own_cache)
    if not any(map(has_attention, own_cache.layers)) and not RecurrentStates(own_cache).slot_floats:
        raise InputError(f"{type(model).__name__} keeps nothing in transformers' cache; build it without --task")
    width = 0 if hidden is None else hidden.shape[-1]
    return Probe(cache=own_cache, cross_cache=cross_cache, encoder_width=width, vocabulary_size=logits.shape[-1])


def _own_logits(model: Any, tokens: Tensor, hidden: Tensor | None) -> Tensor:
    """Return the logits after each token as `generate` computes them: a prompt whole, and a reply token by token."""
    if hidden is None:
        return call_model(model, tokens, None, position_ids=torch.arange(tokens.shape[1])[None])[0]
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    return torch.cat([call_model(model, token, cache, hidden)[0] for token in tokens.split(1, 1)])


class _Trial:
    """A trial compares entries with the model itself, on two short sequences that share their steps."""

    def __init__(self, model: Any, probe: Probe, source: Source | None, context_length: int) -> None:
        generator = torch.Generator().manual_seed(0)
        lengths = [min(length, context_length) for length in _TRIAL_LENGTHS]
        prompts = [torch.randint(probe.vocabulary_size, (length,), generator=generator) for length in lengths]
        padding: Any = getattr(model.config, "pad_token_id", None)
        if padding in range(probe.vocabulary_size):  # Some models do not count it among their positions.
            prompts[0][-2] = padding
        self._prompts = [prompt.tolist() for prompt in prompts]
        self._sources = []
        if source and source.max_tokens:
            self._sources = [source.example, source.example[:, 1:]]
        elif source:
            self._sources = [source.example] * len(prompts)
        self._expected = []
        for number, prompt in enumerate(prompts):
            hidden = model.get_encoder()(self._sources[number])[0] if source else None
            self._expected.append(_own_logits(model, prompt[None], hidden))

    def require_same_logits(self, entries: DecoderEntries) -> None:
        entries = replace(entries, sizes=entries.sizes._replace(dtype=torch.float32))
        for actual, expected in zip(entries.eager_logits(self._prompts, self._sources), self._expected, strict=True):
            is_finite = expected.isfinite()
            error, largest = (actual - expected)[is_finite].abs().max(), expected[is_finite].abs().max()
            if not error <= _TRIAL_TOLERANCE * largest:  # NaN fails too.
                raise UnbatchableError(_FAILED_TRIAL)


def _with_chunks(entries: DecoderEntries, trial: _Trial) -> DecoderEntries:
    """Let a recurrent model take several tokens of a sequence in a step, or note why it cannot."""
    decode = entries.decode
    if decode.states.takes_chunks:
        return entries

    def step(count: int) -> None:
        rows = [Row(sequence, 0, (1 + 97 * sequence) % entries.vocabulary_size) for sequence in range(count)]
        decode(**entries.sequences([1] * count).decode_inputs(rows, [0]))

    cause = decode.states.allow_chunks(decode.model, step, partial(trial.require_same_logits, entries), MAX_ROWS)
    return replace(entries, unchunked_cause=cause)


def _last_module(error: Exception, model: Any) -> str:
    """Return the class of the innermost module that was running when an exception was raised."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    own_modules = {id(module) for module in model.modules()}
    return type(next((owner for owner in reversed(owners) if id(owner) in own_modules), model)).__name__


def _batched_entries(model: Any, probe: Probe, source: Source | None, sizes: CacheSizes) -> DecoderEntries:
    """Return the entries in the first batched form that passes a trial. Otherwise raise the most telling cause."""
    trial = _Trial(model, probe, source, sizes.context_length)
    longrope = find_longrope(model, probe.cache, sizes.context_length)
    causes: list[str] = []
    for form in (form for form in Form if form is not Form.ONE_SEQUENCE):
        try:
            decode = Decode(model, probe, form, sizes.context_length, longrope)
            entries = DecoderEntries(decode=decode, sizes=sizes, source=source)
            trial.require_same_logits(entries)
        except UnbatchableError as error:
            causes.insert(len(causes) if str(error) == _FAILED_TRIAL else 0, str(error))
        except Exception as error:  # The model's own code met what it did not expect.
            log.debug("the model does not take %s", form.name, exc_info=True)
            causes.append(f"{_last_module(error, model)} cannot take rows that have different positions")
        else:
            return _with_chunks(entries, trial)
    raise UnbatchableError(causes[0])


def decoder_entries(
    model: Any, source: Source | None, *, context_length: int, precision: str, is_fallback: bool = False
) -> DecoderEntries:
    """Return the entries of a decoder, or with `source` those of an encoder-decoder. A fallback is never batched."""
    with quiet_transformers():
        hidden = model.get_encoder()(source.example)[0] if source else None
        probe = _probe(model, hidden)
        source_positions = 0 if source is None or hidden is None else source.max_tokens or hidden.shape[1]
        # Beside quantised weights, a long float32 KV cache would be most of what a step reads.
        sizes = CacheSizes(context_length, source_positions, torch.float32 if precision == "float32" else torch.float16)
        try:
            if is_fallback:
                raise UnbatchableError("its batched form cannot be compiled")
            return _batched_entries(model, probe, source, sizes)
        except UnbatchableError as error:
            longrope = find_longrope(model, probe.cache, context_length)
            decode = Decode(model, probe, Form.ONE_SEQUENCE, context_length, longrope)
            entries = DecoderEntries(decode=decode, sizes=sizes, source=source, unbatched_cause=str(error))
            cause = None if decode.states.takes_chunks else "its recurrent layers take chunks only as batches of rows"
            return replace(entries, unchunked_cause=cause)
