"""LongRoPE, which rotates by other factors once a sequence has passed a length that is called its switch here.

transformers chooses the factors for a whole call, by its largest position. A step has rows of many sequences, and
chunks of longer prompts, so here each row is told which to take.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opcarve.errors import InputError

_SWITCH_KEY = "original_max_position_embeddings"


def _switches_of(module: Any) -> set[int]:
    """Return the switches of a rotary embedding's schemes. It may have a scheme for each type of layer."""
    if not hasattr(module, "rope_type"):
        return set()
    parameters = module.config.rope_parameters
    schemes = [parameters] if isinstance(module.rope_type, str) else parameters.values()
    return {scheme[_SWITCH_KEY] for scheme in schemes if scheme and scheme.get("rope_type") == "longrope"}


@dataclass(frozen=True, kw_only=True)
class LongRope:
    """What the engine must know of a model's LongRoPE."""

    switch: int
    recomputes: bool
    """Whether `generate` computes a sequence anew when its reply passes the switch. If not, earlier keys stay."""

    @contextmanager
    def choosing_by_row(self, model: Any, starts_long: Tensor) -> Iterator[None]:
        """Give the long factors to rows past the switch, and to all of a sequence that `starts_long`."""

        def with_both(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _result: Any) -> Any:
            x, *rest = args
            others = dict(kwargs)
            positions = others.pop("position_ids") if "position_ids" in others else rest.pop(0)
            short = module.forward(x, positions.clamp(max=self.switch - 1), *rest, **others)
            past_switch = torch.full_like(positions[..., :1], self.switch)
            long = module.forward(x, torch.cat([positions, past_switch], -1), *rest, **others)
            is_long = (starts_long.view(positions.shape) | (positions >= self.switch))[..., None]
            return tuple(torch.where(is_long, far[..., :-1, :], near) for far, near in zip(long, short, strict=True))

        with ExitStack() as hooks:
            for module in filter(_switches_of, model.modules()):
                hooks.enter_context(module.register_forward_hook(with_both, with_kwargs=True))
            yield


def find_longrope(model: Any, probed_cache: Any, context_length: int) -> LongRope | None:
    """Return the model's LongRoPE, if its switch is within the context window. `probed_cache` holds a few tokens."""
    switches = {switch for module in model.modules() for switch in _switches_of(module) if switch < context_length}
    if not switches:
        return None
    if len(switches) > 1:
        raise InputError(f"the model's layers have several LongRoPE lengths; give --max-length {min(switches)} or less")
    (switch,) = switches
    tokens = torch.zeros((1, switch + 1), dtype=torch.int64)
    inputs = model.prepare_inputs_for_generation(tokens, cache=probed_cache, next_sequence_length=1)
    return LongRope(switch=switch, recomputes=not any(value is probed_cache for value in inputs.values()))
