"""The modules that are exported as the entries `decode` and `encode`.

`decode` computes one step. Its rows are flat: each is one token of some sequence, so prompts and replies share a step.
It returns the logits of the rows in `wanted`. Of these inputs it takes those that its model needs:

    tokens, positions, sequences        for each row. `sequences` says which of the page tables is the row's
    wanted                              the rows whose logits are returned
    full_pool, full_tables              the KV cache of the layers that see all earlier tokens
    window_pool, window_tables          that of the layers with a sliding window
    state_pool, state_slots             the recurrent states, and each row's slot among them
    source_pool, source_tables          the keys and values of the encoder's outputs
    sources, source_lasts               for each row, its table among those, and the last position of its source
    starts_long                         for each row, whether its whole sequence has LongRoPE's long factors
    upto, source_upto                   only their lengths are read, which is how a length of keys becomes a size

A step's keys end within `len(upto) - 1 + rows` positions, and its sources within `len(source_upto)`.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from opcarve.common.torch_private.tracing import seeming_to_compile
from opcarve.errors import InputError
from opcarve.tasks.shared.engine.attention import (
    Attend,
    CachedAttention,
    PlannedCall,
    Survey,
    UnbatchableError,
    attending_with,
    implemented_as,
)
from opcarve.tasks.shared.engine.cache_layers import Update, cache_like, filled_cache, has_attention
from opcarve.tasks.shared.engine.kv_cache import CachedLayer, PagedCache, PageLayout, as_rows
from opcarve.tasks.shared.engine.longrope import LongRope
from opcarve.tasks.shared.engine.recurrent_states import RecurrentStates
from opcarve.tasks.shared.engine.spelled_attention import ScoreMeter, ScoreRule, SpelledAttention

Inputs = Mapping[str, Tensor]
ROW_INPUTS = ("tokens", "positions", "sequences", "state_slots", "sources", "source_lasts", "starts_long")
"""The inputs that have an element for each row."""
_CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")
"""The names under which transformers' models take their cache."""
_MEASURED_KEYS = 4096
"""Attention that a model spells out is measured over this many keys at most, which must exceed any window of its."""


class Form(Enum):
    """How a step's rows are given to transformers' model. Models find their positions in different ways."""

    ROWS_AS_BATCH = auto()
    """Each row is a sequence of one token, so the model's own code keeps the rows apart."""
    ROWS_WITH_KEY_LENGTH = auto()
    """The same, with keys as long as the longest sequence's, from which a model such as T5 works out its bias."""
    ROWS_AS_TOKENS = auto()
    """The rows are one sequence's tokens, for a model such as BART, which counts its positions from the cache's."""
    ROWS_WITH_SPELLED_ATTENTION = auto()
    """Each row is a sequence of one token and no past, for a model such as BLOOM, which spells its attention out."""
    ONE_SEQUENCE = auto()
    """The rows really are one sequence's. The model is given its keys and values, and attends to them itself."""

    @property
    def has_rows_as_batch(self) -> bool:
        return self not in (Form.ROWS_AS_TOKENS, Form.ONE_SEQUENCE)


def cache_parameter_of(model: Any) -> str:
    """Return the name under which the model takes its cache."""
    parameters = inspect.signature(model.forward).parameters
    if name := next((name for name in _CACHE_PARAMETERS if name in parameters), None):
        return name
    raise InputError(f"{type(model).__name__} does not take transformers' cache; build it without --task")


def call_model(model: Any, tokens: Tensor, cache: Any, hidden: Tensor | None = None, **optional: Tensor) -> Tensor:
    """Return the model's logits. `hidden` is its encoder's output, and `optional` is passed as far as it is taken."""
    parameters = inspect.signature(model.forward).parameters
    prefix = "" if hidden is None else "decoder_"
    inputs: dict[str, Any] = {f"{prefix}input_ids": tokens, cache_parameter_of(model): cache, "use_cache": True}
    inputs |= {prefix + name: value for name, value in optional.items() if prefix + name in parameters}
    if hidden is not None:
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=hidden)
    logits: Tensor = model(**inputs).logits
    return logits


@contextmanager
def _head_on_rows(model: Any, wanted: Tensor) -> Iterator[list[bool]]:
    """Hand the model's head only the wanted rows. The list that is yielded stays empty if the head is never called."""
    calls: list[bool] = []

    def choose_rows(_head: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        calls.append(True)
        return (inputs[0].flatten(0, -2)[wanted][None],)

    head = model.get_output_embeddings()
    with ExitStack() as hooks:
        if isinstance(head, nn.Linear):
            hooks.enter_context(head.register_forward_pre_hook(choose_rows))
        yield calls


def _unreadable(*shape: int) -> Tensor:
    """Return a tensor that only stands for something in the cache. A model that read it would show that."""
    return torch.full((), math.nan).expand(shape)


@dataclass(frozen=True, kw_only=True)
class Probe:
    """What a run of the model with transformers' own cache has shown."""

    cache: DynamicCache
    cross_cache: DynamicCache | None
    encoder_width: int
    vocabulary_size: int


class Decode(nn.Module):
    """The entry `decode`."""

    def __init__(self, model: Any, probe: Probe, form: Form, context_length: int, longrope: LongRope | None) -> None:
        """Lay out the caches. If the model cannot take this form, anything may be raised."""
        super().__init__()
        self.model = model
        self.probe = probe
        self.form = form
        self.longrope = longrope
        self.layout = PageLayout()
        self.states = RecurrentStates(probe.cache)
        cross_layers = probe.cross_cache.layers if probe.cross_cache else []
        self.source_layers = [self.layout.add("source", layer.keys, layer.values) for layer in cross_layers]
        self.plan: list[PlannedCall] = []
        self.own_layers: dict[int, CachedLayer] = {}
        """For a model that attends by itself, the place of each layer of its cache that has keys."""
        self.score_rules: list[ScoreRule] = []
        if form is Form.ROWS_WITH_SPELLED_ATTENTION:
            length = min(context_length, _MEASURED_KEYS)
            self.score_rules = self._measure_scores(length)
            if self.score_rules != self._measure_scores(length - 1):
                raise UnbatchableError("the scale or the window of its attention changes with the position")
        if form is Form.ONE_SEQUENCE:
            for number, layer in enumerate(probe.cache.layers):
                if has_attention(layer):
                    self.own_layers[number] = self.layout.add("full", layer.keys, layer.values)
        else:
            self.plan = self._survey(context_length)

    @property
    def takes_lengths(self) -> bool:
        """Whether the entry has the inputs `upto` and, with an encoder, `source_upto`."""
        return self.form in (Form.ROWS_WITH_KEY_LENGTH, Form.ONE_SEQUENCE)

    @property
    def takes_chunks(self) -> bool:
        """Whether a sequence may have several rows in a step.

        Left to itself, a decoder that has an encoder may count positions or lay out keys by the chunk. It has no prompt
        to gain from chunks, so it takes a token at a time, as it does in transformers.
        """
        return self.states.takes_chunks and not (self.source_layers and self.form is Form.ONE_SEQUENCE)

    def _inputs_to_survey(self, count: int) -> Inputs:
        rows = torch.arange(count)
        inputs = {"tokens": rows, "positions": rows, "wanted": rows, "upto": rows, "source_upto": rows}
        return inputs | {"state_pool": torch.zeros(count, self.states.slot_floats), "state_slots": rows}

    def _measure_scores(self, length: int) -> list[ScoreRule]:
        meter, inputs = ScoreMeter(), self._inputs_to_survey(ScoreMeter.ROWS)
        source = [meter.stand_ins(keys, values, 1) for keys, values in self._source_stand_ins(inputs)]

        def update(_layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            return meter.stand_ins(keys, values, length)

        with implemented_as("eager", self.model), meter:
            self._logits(inputs, length - 1, update, source, position_ids=torch.full((meter.ROWS, 1), length - 1))
        return meter.rules

    def _survey(self, context_length: int) -> list[PlannedCall]:
        inputs = self._inputs_to_survey(3)
        survey = Survey(self.layout, context_length, keys_have_length=self.takes_lengths)
        source = self._source_stand_ins(inputs)
        for (keys, values), layer in zip(source, self.source_layers, strict=True):
            survey.note_keys(keys, values, layer)
        self._batched_logits(inputs, survey, source)
        if sum(call.writes for call in survey.plan) < sum(map(has_attention, self.probe.cache.layers)):
            raise UnbatchableError("not all of its attention can be taken over")
        return survey.plan

    def _batch_size(self, inputs: Inputs) -> int:
        return inputs["tokens"].shape[0] if self.form.has_rows_as_batch else 1

    def _source_stand_ins(self, inputs: Inputs) -> list[tuple[Tensor, Tensor]]:
        """Return what stands for each cross-attention layer's keys and values."""
        stand_ins = []
        for layer in self.source_layers:
            shape = (
                self._batch_size(inputs),
                layer.kv_heads,
                inputs["source_upto"].shape[0] if self.form is Form.ROWS_WITH_KEY_LENGTH else 1,
            )
            stand_ins.append((_unreadable(*shape, layer.key_size), _unreadable(*shape, layer.value_size)))
        return stand_ins

    def _logits(
        self, inputs: Inputs, length: Any, update: Update, source: Sequence[tuple[Tensor, Tensor]], **optional: Tensor
    ) -> Tensor:
        """Call the model on rows that follow `length` tokens, and return the wanted logits."""
        batch = self._batch_size(inputs)
        tokens = inputs["tokens"]
        tokens = tokens[:, None] if self.form.has_rows_as_batch else tokens[None]
        cache = own_cache = cache_like(self.probe.cache, length, update)
        hidden = None
        if source:
            cache = EncoderDecoderCache(own_cache, filled_cache(source))
            hidden = _unreadable(batch, source[0][0].shape[2], self.probe.encoder_width)
        with ExitStack() as stack:
            if self.states.slot_floats:
                stack.enter_context(self.states.lent_to(own_cache, inputs["state_pool"], inputs["state_slots"]))
            if self.longrope and "starts_long" in inputs:
                stack.enter_context(self.longrope.choosing_by_row(self.model, inputs["starts_long"]))
            head_calls = stack.enter_context(_head_on_rows(self.model, inputs["wanted"]))
            logits = call_model(self.model, tokens, cache, hidden, **optional).flatten(0, -2)
        return logits if head_calls else logits[inputs["wanted"]]

    def _spelled_logits(self, inputs: Inputs, attend: Attend, source: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        spelled = SpelledAttention(self.score_rules, attend)
        source = [spelled.follow(keys, values) for keys, values in source]

        def update(_layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            return spelled.follow(keys, values)

        with implemented_as("eager", self.model), spelled:
            return self._logits(inputs, 0, update, source, position_ids=inputs["positions"][:, None])

    def _batched_logits(self, inputs: Inputs, attend: Attend, source: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        if self.form is Form.ROWS_WITH_SPELLED_ATTENTION:
            return self._spelled_logits(inputs, attend, source)
        positions = inputs["positions"]

        def update(_layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            if self.form is not Form.ROWS_WITH_KEY_LENGTH:
                return keys, values
            length = inputs["upto"].shape[0] - 1 + positions.shape[0]
            return keys.expand(-1, -1, length, -1), values.expand(-1, -1, length, -1)

        if self.form is Form.ROWS_AS_TOKENS:  # The model adds 0, 1, 2, ... to the length of its cache.
            position_ids, length = positions[None], positions - torch.arange(positions.shape[0])
        else:
            position_ids = length = positions[:, None]
        mask = torch.ones_like(position_ids)  # Given none, some models would make one as long as their cache.
        # Some models expect a tensor for the length of their cache only while they are being compiled.
        with attending_with(attend, self.model), seeming_to_compile():
            return self._logits(inputs, length, update, source, position_ids=position_ids, attention_mask=mask)

    def _logits_of_one_sequence(self, inputs: Inputs, cache: PagedCache) -> Tensor:
        earlier_tokens = inputs["upto"].shape[0] - 1

        def update(number: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            cache.write(self.own_layers[number], as_rows(keys), as_rows(values))
            return cache.gather(self.own_layers[number], earlier_tokens + keys.shape[2])

        source = [cache.gather(layer, inputs["source_upto"].shape[0]) for layer in self.source_layers]
        logits = self._logits(inputs, earlier_tokens, update, source)
        return torch.ops.opcarve.batch_invariant(logits) if self.takes_chunks else logits

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        sequences: Tensor,
        wanted: Tensor,
        full_pool: Tensor | None = None,
        full_tables: Tensor | None = None,
        window_pool: Tensor | None = None,
        window_tables: Tensor | None = None,
        state_pool: Tensor | None = None,
        state_slots: Tensor | None = None,
        source_pool: Tensor | None = None,
        source_tables: Tensor | None = None,
        sources: Tensor | None = None,
        source_lasts: Tensor | None = None,
        starts_long: Tensor | None = None,
        upto: Tensor | None = None,
        source_upto: Tensor | None = None,
    ) -> dict[str, Tensor]:
        inputs = {name: value for name, value in locals().items() if torch.is_tensor(value)}
        for name in ROW_INPUTS:
            if name in inputs:  # This tells capture that they all have one size.
                torch._check(inputs[name].shape[0] == tokens.shape[0])
        is_batched = self.form is not Form.ONE_SEQUENCE
        cache = PagedCache(inputs, sequences, positions, is_batched=is_batched)
        if is_batched:
            attend = CachedAttention(self.plan, cache, inputs)
            logits = self._batched_logits(inputs, attend, self._source_stand_ins(inputs))
        else:
            logits = self._logits_of_one_sequence(inputs, cache)
        cache.commit()
        return {"logits": logits}


class Encode(nn.Module):
    """The entry `encode`, which runs the encoder on one source, and writes the pages of the first table."""

    def __init__(self, decode: Decode) -> None:
        super().__init__()
        self.model = decode.model
        self.source_layers = decode.source_layers
        self.is_batched = decode.form is not Form.ONE_SEQUENCE

    def forward(self, source: Tensor, source_pool: Tensor, source_tables: Tensor) -> dict[str, Tensor]:
        hidden = self.model.get_encoder()(source)[0]
        # Decoding any one token makes the model fill its cache. The compiler drops the rest of that work.
        filled = EncoderDecoderCache(DynamicCache(), DynamicCache())
        call_model(self.model, torch.zeros((1, 1), dtype=torch.int64), filled, hidden)
        positions = torch.arange(hidden.shape[1])
        inputs = {"source_pool": source_pool, "source_tables": source_tables}
        cache = PagedCache(inputs, torch.zeros_like(positions), positions, is_batched=self.is_batched)
        for place, layer in zip(self.source_layers, filled.cross_attention_cache.layers, strict=True):
            cache.write(place, as_rows(layer.keys), as_rows(layer.values))
        cache.commit()
        return {"hidden": hidden}
