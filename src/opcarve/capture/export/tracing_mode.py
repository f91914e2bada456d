"""This module steps in for the calls that `torch.export` cannot trace by itself, and records where it did."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from opcarve.capture.eager.failures import current_location
from opcarve.capture.export.known_values import KnownValues
from opcarve.capture.export.symbolic_calls import call_symbolically


class TracingMode(TorchFunctionMode):
    """This mode sees every call that the model makes to torch during one trace."""

    def __init__(self, known_values: KnownValues | None) -> None:
        super().__init__()
        self._known_values = known_values
        self.obstacles: dict[str, None] = {}
        """The calls at which an export without this mode would have stopped, as an ordered set of messages."""
        self.weights_read: dict[object, str] = {}
        """The storage of every weight whose values the Python code read, with the first line that did."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = call_symbolically(function, args, kwargs)
        if result is not NotImplemented:
            self.obstacles[f"torch.export fixes a dynamic size in {function.__name__}{current_location()}"] = None
            return result
        if self._known_values is not None:
            result = self._known_values.evaluate(function, args, kwargs)
            if result is not NotImplemented:
                location = current_location()
                self.obstacles[f"torch.export cannot follow Python code that reads a tensor's values{location}"] = None
                for storage in self._known_values.storages_read:
                    self.weights_read.setdefault(storage, location)
                return result
        return function(*args, **kwargs)
