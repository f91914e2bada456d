"""Which kernel serves this call? The handler protocol, the ordered registry and the plan."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from opcarve.capture.graph.gaps import group_gaps
from opcarve.common.records.verdicts import Gap, Verdict
from opcarve.errors import InputError, OpcarveError, cause_of

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.partition import Partition

Runner = Callable[..., Sequence[Any]]
"""Takes one value for each of a piece's inputs, and returns one for each of its outputs."""


@dataclass(frozen=True)
class Options:
    """What the user chose that may change a verdict."""

    static_kernels: bool = True
    threads: int = 0
    """0 leaves the number to each engine."""
    delegates: Mapping[str, Runner] = field(default_factory=dict, compare=False)
    """The compiled code of each delegate, by name."""


@runtime_checkable
class Handler(Protocol):
    @property
    def name(self) -> str: ...

    def accepts(self, call: Call, options: Options) -> Verdict:
        """A cheap verdict: it runs no vendor's tool."""


@runtime_checkable
class Executes(Handler, Protocol):
    """A handler that `run` can use. It may set these attributes to True:

    `runs_only`, if it has nothing to say of an operator in general, so that `explain` leaves it out;
    `keeps_aliases`, if its views and in-place calls act on the very tensors that it is given, as the dispatcher's do;
    `compiles_weights`, if it computes what follows from weights alone while it prepares, and keeps state itself.
    """

    def prepare(self, piece: Partition, options: Options) -> Runner:
        """Make a group of accepted calls ready to run, or raise Declined."""


@runtime_checkable
class HasOwnThreads(Protocol):
    """A runner whose engine has a thread pool beside torch's."""

    @property
    def has_own_threads(self) -> Literal[True]: ...


@runtime_checkable
class HasState(Protocol):
    """A runner that keeps the buffers that its calls change."""

    def reset(self) -> None: ...


class Declined(Exception):
    """A handler gives calls back after a closer look, and those later in the order are asked."""

    def __init__(self, reason: str, calls: Iterable[Call] = ()) -> None:
        """Without `calls`, the whole piece is given back."""
        super().__init__(reason)
        self.calls = tuple(calls)


@runtime_checkable
class TakesArgument(Protocol):
    """A handler that users may name as `NAME:ARGUMENT`."""

    def with_argument(self, argument: str) -> Handler:
        """The handler for that argument, or an InputError that lists the valid ones."""


class Registry:
    """Handlers by name, in order. `fill` runs once, at first use, whichever thread gets there."""

    def __init__(self, fill: Callable[[], Iterable[Handler]] = tuple) -> None:
        self._fill = fill
        self._lock = threading.RLock()
        self._handlers: list[Handler] | None = None

    def _filled(self) -> list[Handler]:
        with self._lock:
            if self._handlers is None:
                self._handlers = []  # A plug-in may call `register` while it is being imported.
                try:
                    for handler in self._fill():
                        before, after = (getattr(handler, side, None) for side in ("before", "after"))
                        self.register(handler, before=before, after=after)
                except BaseException:
                    self._handlers = None
                    raise
            return self._handlers

    def register(self, handler: Handler, *, before: str | None = None, after: str | None = None) -> None:
        """Add a handler: last, unless `before` or `after` names its neighbour."""
        if not isinstance(handler, Handler):
            raise InputError(f"{handler!r} is not a handler; give it a `name` and `accepts(call, options)`")
        if before and after:
            raise InputError("a handler goes before one handler or after one; give only one of the two")
        with self._lock:
            handlers = self._filled()
            if any(other.name == handler.name for other in handlers):
                raise InputError(f"a handler named {handler.name!r} is already registered; choose another name")
            neighbour = before or after
            place = handlers.index(self._named(neighbour)) + bool(after) if neighbour else len(handlers)
            handlers.insert(place, handler)

    def handlers(self) -> tuple[Handler, ...]:
        with self._lock:
            return tuple(self._filled())

    def get(self, typed: str) -> Handler:
        """The handler for `NAME` or `NAME:ARGUMENT`."""
        name, colon, argument = typed.partition(":")
        handler = self._named(name)
        if not colon:
            return handler
        if not isinstance(handler, TakesArgument):
            raise InputError(f"{name} takes no argument; write it without ':{argument}'")
        return handler.with_argument(argument)

    def _named(self, name: str) -> Handler:
        handlers = {handler.name: handler for handler in self.handlers()}
        if name not in handlers:
            raise InputError(f"unknown target {name!r}; choose from {', '.join(handlers)}")
        return handlers[name]


@dataclass(frozen=True)
class Assignment:
    call: Call
    verdicts: tuple[tuple[str, Verdict], ...]
    """Each handler that was asked, in order, with its answer. Only the last can have accepted."""

    @property
    def handler(self) -> str | None:
        return next((name for name, verdict in self.verdicts if verdict.ok), None)


@dataclass(frozen=True)
class Plan:
    assignments: tuple[Assignment, ...]

    def gaps(self) -> tuple[Gap, ...]:
        """The calls that no handler took."""
        return group_gaps((each.call, _refusal(each.verdicts)) for each in self.assignments if each.handler is None)


def _refusal(verdicts: Sequence[tuple[str, Verdict]]) -> Verdict:
    if len(verdicts) == 1:
        return verdicts[0][1]
    return Verdict("unsupported", reason="; ".join(f"{name}: {verdict.reason}" for name, verdict in verdicts))


def make_plan(calls: Iterable[Call], handlers: Sequence[Handler], options: Options | None = None) -> Plan:
    """Give each call to the first handler that accepts it."""
    assignments = []
    for call in calls:
        verdicts = []
        for handler in handlers:
            try:
                verdict = handler.accepts(call, options or Options())
            except OpcarveError:
                raise
            except Exception as error:
                where = f"{call.op} at {call.site}"
                raise InputError(f"handler {handler.name!r} raised on {where}: {cause_of(error)}") from error
            verdicts.append((handler.name, verdict))
            if verdict.ok:
                break
        assignments.append(Assignment(call, tuple(verdicts)))
    return Plan(tuple(assignments))
