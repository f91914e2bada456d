"""The context of a build that generates, and the lengths within it at which a model starts to compute otherwise."""

import re
from collections.abc import Iterator
from typing import Any

from opcarve.errors import InputError
from opcarve.tasks.recipe import Request
from opcarve.tasks.shared.text_encoder import model_limit

USUAL_CONTEXT = 4096
USUAL_SOURCE = 1024
"""The cache takes memory for its whole length, so a model that could take more gets this much unless asked."""
MOST_CONTEXT = 1 << 19
_NAMES_OF_SWITCHES = re.compile(r"window|chunk|max_distance|floor_scale")
"""Of a config's keys: a sliding window, a chunk of attention, the reach of relative positions, a step in a scale."""


def _nested(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield settings
    for value in settings.values():
        if isinstance(value, dict):
            yield from _nested(value)


def _longrope_switch(config: Any) -> int | None:
    """Past this length LongRoPE rotates every position by other factors, so transformers computes its cache anew."""
    settings, name = config.get_text_config(decoder=True).to_dict(), "original_max_position_embeddings"
    schemes = (scheme for scheme in _nested(settings) if scheme.get("rope_type") == "longrope")
    return min(filter(None, (scheme.get(name) or settings.get(name) for scheme in schemes)), default=None)


def audit_context(request: Request) -> None:
    switch = _longrope_switch(request.checkpoint.config)
    if switch and request.max_length and request.max_length > switch:
        request.checkpoint.audit.obstacle(
            f"rope_type='longrope' in config.json changes its factors past {switch:,} tokens, which is not honoured",
            f"give --max-length {switch} or less",
        )


def choose_context(request: Request, model: Any) -> tuple[int, list[str]]:
    """The context in tokens, and a note if the model could take more."""
    possible, asked = model_limit(model), request.max_length
    most = min(possible or MOST_CONTEXT, MOST_CONTEXT)
    if asked is None:
        usual = USUAL_SOURCE if model.config.is_encoder_decoder else USUAL_CONTEXT
        context = min(most, usual, _longrope_switch(model.config) or usual)
        return context, [] if context == possible else [f"the context is {context:,} tokens; --max-length sets it"]
    if asked > most:
        raise InputError(f"--max-length is {asked:,}, and this model's build can take {most:,} tokens; give no more")
    return asked, []


def switches_of(config: Any) -> set[int]:
    """The lengths that the config names as a switch. One that is none costs only a comparison."""
    return {
        value
        for settings in _nested(config.get_text_config(decoder=True).to_dict())
        for name, value in settings.items()
        if isinstance(name, str) and _NAMES_OF_SWITCHES.search(name) and type(value) is int and value > 1
    }
