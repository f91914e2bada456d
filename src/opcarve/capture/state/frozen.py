"""Whether a later result of a model can depend on what an earlier call left in Python objects.

Two experiments in eager PyTorch decide it. The examples must give the same result after other calls as they do at
first, which a cache passes. And whatever keeps changing, as a counter does, is replaced by an `Unknown`, which must
not reach the result however the model's questions about it are answered.
"""

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, Self

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.eager.runs import Inputs, call_repeatably, clone_tensors, perturbed, results_agree, with_axes
from opcarve.capture.graph.signature import state_of
from opcarve.capture.sizes import Ranges
from opcarve.capture.state.containers import (
    Changes,
    Slot,
    Snapshot,
    TensorContents,
    equal,
    merged,
    places_in,
    tensors_in,
)
from opcarve.capture.state.reachable import reachable_containers
from opcarve.capture.state.tracking import PythonState, changeable_weights
from opcarve.common.torch_private.graphs import pytree

_PATTERNS = list(itertools.product((False, True), repeat=3))
"""The answers that an Unknown gives, each pattern over and over."""
_MAX_ANSWERS = 3000
_MAX_SUSPECTS = 16


class _Used(BaseException):
    """The model needs an Unknown's value. It is no Exception, so that the model's own handlers let it pass."""


class Unknown:
    """Stands for any value. What is computed from it is unknown too, and its truth follows a pattern."""

    def __init__(self, pattern: Iterable[bool]) -> None:
        self._answers = itertools.islice(itertools.cycle(pattern), _MAX_ANSWERS)
        self.was_asked = False

    def __bool__(self) -> bool:
        self.was_asked = True
        return next(self._answers, False)

    def __len__(self) -> int:
        return 1 << 30 if self else 0

    def __format__(self, _: str) -> str:
        return "?"

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        writes = re.fullmatch(r"[^_]\w*_|__setitem__", function.__name__) or "out" in (kwargs or {})
        if writes:
            raise _Used
        return next(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls))

    def _absorb(self, *_: Any, **__: Any) -> Self:
        return self

    def _refuse(self, *_: Any) -> Any:
        raise _Used


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("lt", "le", "eq", "ne", "gt", "ge", "neg", "abs", "invert", "round", "call", "next", "contains")
for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_OTHERS, "getitem", "setitem", "delitem"):
    setattr(Unknown, f"__{_name}__", Unknown._absorb)
for _name in ("index", "int", "float", "iter", "hash", "array"):
    setattr(Unknown, f"__{_name}__", Unknown._refuse)


def _accepts(source: EagerModel, inputs: Inputs) -> bool:
    try:
        call_repeatably(source.module, inputs)
    except Exception:
        return False
    return True


class _Experiment:
    """Watches the result of one module while all that share objects with it, itself among them, are called."""

    def __init__(self, state: PythonState, subject: EagerModel, sources: Sequence[EagerModel]) -> None:
        self._start, self._subject, self._sources = state.start, subject, sources
        self._examples: Inputs = subject.args, subject.kwargs
        self._first_values = {place: place.get() for place in state.carried}
        self._weights = [weight for program in state.programs for weight in changeable_weights(program)]
        self._has_state = any(map(state_of, state.programs))
        tensors = [*self._weights, *tensors_in(list(self._first_values.values()))]
        self._first_elements = Snapshot(TensorContents("", each) for each in tensors)
        self._expected = self._call(self._examples)

    def _reset_carried_state(self) -> None:
        self._first_elements.restore()
        for place, value in self._first_values.items():
            place.set(value)

    def _call(self, inputs: Inputs) -> list[Any]:
        """All that a call gives, and the state that it leaves to the program."""
        try:
            given = call_repeatably(self._subject.module, inputs)
            state = [*self._weights, *tensors_in([place.get() for place in self._first_values])]
            return [*given, *clone_tensors(state)]
        finally:
            self._reset_carried_state()

    def _is_as_at_first(self) -> bool:
        try:
            return results_agree(self._call(self._examples), self._expected)
        except Exception:  # A call that eager refuses has no result to get wrong.
            return True

    def _disturb(self, direction: int) -> None:
        """Call with the most different inputs that each module accepts. A second round lets carried state spread."""
        for source in [*self._sources] * (2 if self._has_state else 1):
            examples = source.args, source.kwargs
            for inputs in (*(perturbed(examples, direction, integers=each) for each in (True, False)), examples):
                if _accepts(source, inputs):
                    break
        self._reset_carried_state()

    def _snapshot(self) -> Snapshot:
        """Of the objects that the calls have made, too."""
        return Snapshot(reachable_containers(*(source.module for source in self._sources)))

    def _changes(self, since: Snapshot) -> Changes:
        """A tensor that was computed again, to the same values, is no change."""
        found = {}
        for holder, places in since.changed().items():
            within = [each for each in places if each.holder is holder]
            moved = [each for each in within if not equal(since.value_at(each), each.get())]
            if moved or not within:
                found[holder] = moved or places
        return found

    def _culprits(self) -> list[str]:
        """With the result changed: the one place that has to be put back for it to be as at first, or else all."""
        start, changed = self._start, self._start.changed()
        later = self._snapshot()
        for place in [each for each in places_in(changed) if each.holder in changed][:_MAX_SUSPECTS]:
            place.set(start.value_at(place))
            restored = self._is_as_at_first()
            later.restore()
            if restored:
                return [place.name]
        return _names(changed)

    def _ignores(self, places: list[Slot], moving: Changes, settled: Snapshot) -> bool:
        drawn = not all(moving.values())  # A random generator of the process has no place; each call is one more try.
        allowed = set(places_in(moving))
        for pattern in _PATTERNS:
            settled.restore()
            unknown = Unknown(pattern)
            for place in places:
                place.set(unknown)
            try:
                found = self._call(self._examples)
            except (Exception, _Used):
                return False
            if not results_agree(found, self._expected) or not allowed.issuperset(places_in(self._changes(settled))):
                return False
            if not unknown.was_asked and not drawn:
                break
        return True

    def influences(self, other_sizes: Iterable[Inputs]) -> list[str]:
        for inputs in other_sizes:
            self._start.restore()
            accepted = _accepts(self._subject, inputs)
            self._reset_carried_state()
            if accepted and not self._is_as_at_first():
                return self._culprits()
        self._start.restore()
        self._disturb(1)
        settled = self._snapshot()
        self._disturb(-1)
        moving = self._changes(settled)
        if not self._is_as_at_first():
            return self._culprits()
        moving = merged(moving, self._changes(settled))
        places = places_in(moving)
        if not moving or self._ignores(places, moving, settled):
            return []
        alone = (each for each in places[:_MAX_SUSPECTS] if not self._ignores([each], moving, settled))
        return [each.name for each in itertools.islice(alone, 1)] or _names(moving)


def _names(changed: Changes) -> list[str]:
    named = ([each.name for each in places] or [holder.name] for holder, places in changed.items())
    return list(dict.fromkeys(itertools.chain.from_iterable(named)))


def _other_sizes(source: EagerModel, ranges: Ranges) -> Iterator[Inputs]:
    if ranges:
        leaves = source.leaves()
        sizes = {(name, axis): leaves[name].shape[axis] for name, axis in ranges}
        others = {key: ranges[key].neighbours(size)[0] for key, size in sizes.items()}
        yield with_axes((source.args, source.kwargs), leaves, others)


def frozen_state(state: PythonState, source: EagerModel, ranges: Ranges, sources: Sequence[EagerModel]) -> list[str]:
    """The names of what the model changes and reads again, and the program does not carry."""
    if not state.changed:
        return []
    try:
        with redirect_stdout(io.StringIO()):
            try:
                experiment = _Experiment(state, source, sources)
            except Exception:  # The model runs only when it is traced, so there are no eager results to differ from.
                return []
            return experiment.influences(_other_sizes(source, ranges))
    finally:
        state.start.restore()
