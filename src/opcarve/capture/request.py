"""A request says which model to capture, and on which inputs. It can be made without importing torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from opcarve.capture.sizes import Dynamic, InputShapes, Ranges, Shapes, parse_dynamic, parse_shapes

if TYPE_CHECKING:
    import torch

    from opcarve.capture.model import Captured, Entries, Model


@dataclass(frozen=True, eq=False)
class ModelRequest:
    """A request holds the arguments with which every public function names a model, as the user gave them."""

    model: Model | Captured | Entries
    args: Sequence[Any] | torch.Tensor | None = None
    kwargs: Mapping[str, Any] | None = None
    shapes: Shapes = None
    dynamic: Dynamic = None
    entry: str | None = None
    """The name of the one entry to take from a model that has several."""
    mapped: bool = False
    """Whether a large model's weights may stay in its files. Only opcarve's own compiler takes such a model."""
    check_size: Callable[[Any], None] | None = None
    """This is given a large Hugging Face model's `ModelSize` before the download, and may refuse it."""

    def __post_init__(self) -> None:
        # A request is read more than once, which would exhaust a generator.
        for option in ("shapes", "dynamic"):
            value = getattr(self, option)
            if value and not isinstance(value, str | Mapping):
                object.__setattr__(self, option, list(value))

    @property
    def has_examples(self) -> bool:
        """Whether the caller gave example inputs, which replace the model's own."""
        return self.args is not None or self.kwargs is not None

    @cached_property
    def input_shapes(self) -> InputShapes:
        """Return `shapes`, parsed. Bad syntax raises InputError."""
        return parse_shapes(self.shapes)

    @cached_property
    def ranges(self) -> Ranges:
        """Return `dynamic`, parsed. Bad syntax raises InputError."""
        return parse_dynamic(self.dynamic)
