"""The context length of a build, and the boundaries within it at which a model starts to compute differently."""

import re
from collections.abc import Iterator
from typing import Any

from opcarve.errors import InputError
from opcarve.tasks.recipe import Request
from opcarve.tasks.shared.engine.entries import DecoderEntries
from opcarve.tasks.shared.text_lengths import max_positions

MAX_CONTEXT_LENGTH = 1 << 19
DEFAULT_CACHE_BYTES = 4 << 30
"""The default context window is the model's own, as far as one sequence's KV cache stays within this."""
UNSTATED_SOURCE_LENGTH = 1024
"""An encoder takes memory with the square of its source, so one that states no limit gets this unless asked."""
_MAX_DEFAULT_BOUNDARY = 8192
"""The default context window ends at any boundary beyond this, since verifying across it would take too long."""
_BOUNDARY_KEY = re.compile(r"window|chunk|max_distance|floor_scale")
"""The config keys of a sliding window, a chunk of attention, the reach of relative positions, and a step in a scale."""


def _with_nested(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a dict of settings, and every dict within it."""
    yield settings
    for value in settings.values():
        if isinstance(value, dict):
            yield from _with_nested(value)


def longest_context(request: Request, model: Any) -> int:
    """Return `--max-length`, or else the most tokens that the model's positions allow."""
    positions = max_positions(model)
    most = min(positions or MAX_CONTEXT_LENGTH, MAX_CONTEXT_LENGTH)
    if request.max_length is None:
        return UNSTATED_SOURCE_LENGTH if model.config.is_encoder_decoder and not positions else most
    if request.max_length > most:
        raise InputError(
            f"--max-length is {request.max_length:,}, and this model's build can take {most:,} tokens; give no more"
        )
    return request.max_length


def default_context(decoder: DecoderEntries) -> int:
    """Return the context length where none is asked for, given the entries for the longest."""
    distant = [boundary for boundary in boundaries_of(decoder) if boundary > _MAX_DEFAULT_BOUNDARY]
    in_memory = DEFAULT_CACHE_BYTES // max(decoder.bytes_per_token, 1)
    return min(decoder.context_length, in_memory, *distant)


def context_notes(request: Request, decoder: DecoderEntries) -> list[str]:
    """Return a note for the build's summary, if the context window is neither the model's own nor what was asked."""
    if request.max_length or decoder.context_length == max_positions(decoder.decode.model):
        return []
    return [f"the context window is {decoder.context_length:,} tokens; --max-length sets it"]


def boundaries_of(decoder: DecoderEntries) -> set[int]:
    """Return the lengths that may be boundaries. One that is none costs only a comparison."""
    config, longrope = decoder.decode.model.config, decoder.decode.longrope
    stated = {
        value
        for settings in _with_nested(config.get_text_config(decoder=True).to_dict())
        for key, value in settings.items()
        if isinstance(key, str) and _BOUNDARY_KEY.search(key) and type(value) is int and value > 1
    }
    return stated | {longrope.switch} if longrope else stated
