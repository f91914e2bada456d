"""The calls that `torch.export` cannot trace by itself, and a record of the lines at which it needed help."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from opcarve.capture.eager.failures import current_location
from opcarve.capture.export.known_values import KnownValues
from opcarve.capture.export.symbolic_calls import substituted
from opcarve.capture.graph.signature import state_of
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import InputError


class Assistant(TorchFunctionMode):
    """Stands between the model and torch for one trace."""

    def __init__(self, known: KnownValues | None = None) -> None:
        super().__init__()
        self._known = known
        self.obstacles: dict[str, None] = {}
        """What an export without this mode would have stopped at."""
        self.constants: dict[object, str] = {}
        """By its memory, each weight whose values the Python code read, with the first line that did."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (result := substituted(function, args, kwargs)) is not NotImplemented:
            self.obstacles[f"torch.export fixes a dynamic size in {function.__name__}{current_location()}"] = None
            return result
        if self._known and (result := self._known.answer(function, args, kwargs)) is not NotImplemented:
            location = current_location()
            self.obstacles[f"torch.export cannot follow Python code that reads a tensor's values{location}"] = None
            self.constants = dict.fromkeys(self._known.read, location) | self.constants
            return result
        return function(*args, **kwargs)

    def noted_on(self, program: ExportedProgram) -> ExportedProgram:
        self._known = None
        _assistants[program] = self
        return program


_assistants: WeakKeyDictionary[ExportedProgram, Assistant] = WeakKeyDictionary()


def export_obstacles(program: ExportedProgram) -> list[str]:
    """Why another tool, which calls `torch.export` on the module itself, would not get this program."""
    return list(_assistants[program].obstacles) if program in _assistants else []


def require_unwritten_constants(programs: Sequence[ExportedProgram]) -> None:
    """Refuse programs that share a weight which one of them branches on and another writes to."""
    written = {storage_of(weight) for program in programs for weight in state_of(program)}
    for assistant in filter(None, map(_assistants.get, programs)):
        for memory in written.intersection(assistant.constants):
            raise InputError(
                f"the model's Python code reads a tensor's values{assistant.constants[memory]}, and another of its "
                "entries or paths writes to that tensor; use torch.where or torch.cond there"
            )
