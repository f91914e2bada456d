"""The context length of a build, and the boundaries within it at which a model starts to compute differently."""

import re
from collections.abc import Iterator
from typing import Any

from opcarve.errors import InputError
from opcarve.tasks.recipe import Request
from opcarve.tasks.shared.text_lengths import max_positions

# The KV cache takes memory for its whole length, so a model that could take more gets these unless asked.
DEFAULT_CONTEXT_LENGTH = 4096
DEFAULT_ENCODER_DECODER_LENGTH = 1024
MAX_CONTEXT_LENGTH = 1 << 19
_BOUNDARY_KEY = re.compile(r"window|chunk|max_distance|floor_scale")
"""The config keys of a sliding window, a chunk of attention, the reach of relative positions, and a step in a scale."""


def _with_nested(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a dict of settings, and every dict within it."""
    yield settings
    for value in settings.values():
        if isinstance(value, dict):
            yield from _with_nested(value)


def _longrope_boundary(config: Any) -> int | None:
    """Return the length past which LongRoPE rotates all positions by other factors, if the model uses it.

    There transformers computes its whole KV cache anew, which a build does not.
    """
    settings = config.get_text_config(decoder=True).to_dict()
    key = "original_max_position_embeddings"
    schemes = (scheme for scheme in _with_nested(settings) if scheme.get("rope_type") == "longrope")
    boundaries = (scheme.get(key) or settings.get(key) for scheme in schemes)
    return min(filter(None, boundaries), default=None)


def audit_context_length(request: Request) -> None:
    """Note a `--max-length` past which the build would not compute as transformers does."""
    boundary = _longrope_boundary(request.checkpoint.config)
    if boundary and request.max_length and request.max_length > boundary:
        request.checkpoint.audit.note_obstacle(
            f"rope_type='longrope' in config.json changes its factors past {boundary:,} tokens, which is not honoured",
            f"give --max-length {boundary} or less",
        )


def choose_context_length(request: Request, model: Any) -> tuple[int, list[str]]:
    """Return the context length in tokens, and a note for the build's summary if the model could take more."""
    positions = max_positions(model)
    most = min(positions or MAX_CONTEXT_LENGTH, MAX_CONTEXT_LENGTH)
    asked = request.max_length
    if asked is None:
        default = DEFAULT_ENCODER_DECODER_LENGTH if model.config.is_encoder_decoder else DEFAULT_CONTEXT_LENGTH
        length = min(most, default, _longrope_boundary(model.config) or default)
        notes = [] if length == positions else [f"the context window is {length:,} tokens; --max-length sets it"]
        return length, notes
    if asked > most:
        raise InputError(f"--max-length is {asked:,}, and this model's build can take {most:,} tokens; give no more")
    return asked, []


def boundaries_of(config: Any) -> set[int]:
    """Return the lengths in the config that may be boundaries. One that is none costs only a comparison."""
    return {
        value
        for settings in _with_nested(config.get_text_config(decoder=True).to_dict())
        for key, value in settings.items()
        if isinstance(key, str) and _BOUNDARY_KEY.search(key) and type(value) is int and value > 1
    }
