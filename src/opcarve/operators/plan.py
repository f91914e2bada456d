"""Defines the handler protocol, the ordered registry of handlers, and the plan that gives each call a handler."""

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

DELEGATE_CALL = "higher_order::executorch_call_delegate"
"""This operator calls code that was compiled beforehand, which only the `delegate` handler runs."""

Runner = Callable[..., Sequence[Any]]
"""A runner takes one value for each of a partition's inputs, and returns one for each of its outputs."""


@dataclass(frozen=True)
class Options:
    """The options hold what the user chose that may change a verdict or a runner."""

    static_kernels: bool = True
    threads: int = 0
    """0 leaves the number to each engine."""
    delegates: Mapping[str, Runner] = field(default_factory=dict, compare=False)
    """This holds the compiled code of each delegate, by name."""


@runtime_checkable
class Handler(Protocol):
    """A handler speaks for one target, and says which calls the target takes."""

    @property
    def name(self) -> str: ...

    def accepts(self, call: Call, options: Options) -> Verdict:
        """Return a cheap verdict, without running a vendor's tool."""


@runtime_checkable
class Executes(Handler, Protocol):
    """A handler that can also execute calls serves `run` and `compile`. It may set these attributes to True:

    - `runs_only`, if it has nothing to say of an operator in general, so that `explain` leaves it out;
    - `keeps_aliases`, if its views and in-place calls act on the very tensors that it is given, as the dispatcher's do;
    - `compiles_weights`, if it folds what follows from weights alone while it prepares, and keeps state itself.
    """

    def prepare(self, partition: Partition, options: Options, /) -> Runner:
        """Make a partition of accepted calls ready to run, or raise Declined."""


@runtime_checkable
class HasOwnThreads(Protocol):
    """This marks a runner whose engine has a thread pool beside torch's."""

    @property
    def has_own_threads(self) -> Literal[True]: ...


@runtime_checkable
class HasState(Protocol):
    """Such a runner keeps the buffers that its calls change."""

    def reset(self) -> None:
        """Put those buffers back to their first values."""


class Declined(Exception):
    """A handler raises this to give calls back after a closer look. Those later in the order are then asked."""

    def __init__(self, reason: str, calls: Iterable[Call] = ()) -> None:
        """Without `calls`, the whole partition is given back."""
        super().__init__(reason)
        self.calls = tuple(calls)


@runtime_checkable
class TakesArgument(Protocol):
    """Users may name such a handler as `NAME:ARGUMENT`."""

    def with_argument(self, argument: str) -> Handler:
        """Return the handler for that argument, or raise an InputError that lists the valid ones."""


class Registry:
    """A registry holds handlers by name, in order. `discover` runs once, at first use, whichever thread gets there."""

    def __init__(self, discover: Callable[[], Iterable[Handler]] = tuple) -> None:
        self._discover = discover
        self._lock = threading.RLock()
        self._handlers: list[Handler] | None = None

    def _discovered(self) -> list[Handler]:
        with self._lock:
            if self._handlers is None:
                self._handlers = []  # A plug-in may call `register` while it is being imported.
                try:
                    for handler in self._discover():
                        before, after = getattr(handler, "before", None), getattr(handler, "after", None)
                        self.register(handler, before=before, after=after)
                except BaseException:
                    self._handlers = None
                    raise
            return self._handlers

    def register(self, handler: Handler, *, before: str | None = None, after: str | None = None) -> None:
        """Add a handler. It goes last, unless `before` or `after` names its neighbour."""
        if not isinstance(handler, Handler):
            raise InputError(f"{handler!r} is not a handler; give it a `name` and `accepts(call, options)`")
        if before and after:
            raise InputError("a handler goes before one handler or after one; give only one of the two")
        with self._lock:
            handlers = self._discovered()
            if any(registered.name == handler.name for registered in handlers):
                raise InputError(f"a handler named {handler.name!r} is already registered; choose another name")
            if before:
                handlers.insert(handlers.index(self._named(before)), handler)
            elif after:
                handlers.insert(handlers.index(self._named(after)) + 1, handler)
            else:
                handlers.append(handler)

    def handlers(self) -> tuple[Handler, ...]:
        """Return every handler, in order."""
        with self._lock:
            return tuple(self._discovered())

    def get(self, target: str) -> Handler:
        """Return the handler for `NAME` or `NAME:ARGUMENT`."""
        name, colon, argument = target.partition(":")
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
    """An assignment holds one call and the verdicts that decided its handler."""

    call: Call
    verdicts: tuple[tuple[str, Verdict], ...]
    """These are the handlers that were asked, in order, with their answers. Only the last can have accepted."""

    @property
    def handler(self) -> str | None:
        """Return the name of the handler that took the call, or None if none did."""
        return next((name for name, verdict in self.verdicts if verdict.ok), None)

    @property
    def verdict(self) -> Verdict:
        """Return the last handler's verdict, or a refusal with each one's reason if several refused."""
        _, last_verdict = self.verdicts[-1]
        if last_verdict.ok or len(self.verdicts) == 1:
            return last_verdict
        return Verdict("unsupported", reason="; ".join(f"{name}: {verdict.reason}" for name, verdict in self.verdicts))


@dataclass(frozen=True)
class Plan:
    """A plan holds an assignment for each call of a model, in the model's order."""

    assignments: tuple[Assignment, ...]

    def gaps(self) -> tuple[Gap, ...]:
        """Return the calls that no handler took."""
        return group_gaps(
            (assignment.call, assignment.verdict) for assignment in self.assignments if assignment.handler is None
        )


def _ask(handler: Handler, call: Call, options: Options) -> Verdict:
    """Return the handler's verdict. What a plug-in raises becomes a message that names it and the call."""
    try:
        return handler.accepts(call, options)
    except OpcarveError:
        raise
    except Exception as error:
        raise InputError(f"handler {handler.name!r} raised on {call.op} at {call.site}: {cause_of(error)}") from error


def make_plan(calls: Iterable[Call], handlers: Sequence[Handler], options: Options | None = None) -> Plan:
    """Give each call to the first handler that accepts it."""
    assignments = []
    for call in calls:
        verdicts = []
        for handler in handlers:
            verdict = _ask(handler, call, options or Options())
            verdicts.append((handler.name, verdict))
            if verdict.ok:
                break
        assignments.append(Assignment(call, tuple(verdicts)))
    return Plan(tuple(assignments))
