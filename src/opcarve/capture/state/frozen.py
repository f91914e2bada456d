"""This module tests whether a later result of a model can depend on what an earlier call left in Python objects.

Two experiments in eager PyTorch decide it. The examples must give the same result after other calls as they do at
first, which a cache passes. And whatever keeps changing, as a counter does, is replaced by an `Unknown`, which must
not reach the result, whichever way the model's branches on it go.
"""

import io
import itertools
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.eager.resize import with_axes
from opcarve.capture.eager.runs import Inputs, call_repeatably, clone_tensors, perturbed, results_agree
from opcarve.capture.graph.signature import state_of
from opcarve.capture.sizes import Ranges
from opcarve.capture.state.containers import (
    Changes,
    Slot,
    Snapshot,
    TensorContents,
    changed_slots,
    deep_equal,
    merge_changes,
    tensors_in,
)
from opcarve.capture.state.reachable import reachable_containers
from opcarve.capture.state.tracking import PythonState, mutable_weights
from opcarve.capture.state.unknown import Unknown, ValueNeeded

_BRANCH_PATTERNS = list(itertools.product((False, True), repeat=3))
"""An Unknown repeats one of these patterns as the outcomes of the branches on it."""
_MAX_SUSPECTS = 16
"""At most this many slots are tried alone, to name the one at fault."""


def frozen_state(state: PythonState, model: EagerModel, ranges: Ranges, all_models: Sequence[EagerModel]) -> list[str]:
    """Return the names of what a model changes and reads again, and its program does not carry.

    `all_models` are those that were traced together, `model` among them.
    """
    if not state.changed:
        return []
    try:
        with redirect_stdout(io.StringIO()):
            try:
                experiment = _Experiment(state, model, all_models)
            except Exception:  # The model runs only when it is traced, so there are no eager results to differ from.
                return []
            return experiment.after_other_size(ranges) or experiment.after_other_values()
    finally:
        state.initial.restore()


def _accepts(model: EagerModel, inputs: Inputs) -> bool:
    try:
        call_repeatably(model.module, inputs)
    except Exception:
        return False
    return True


def _names(changes: Changes) -> list[str]:
    names = []
    for container, slots in changes.items():
        names += [slot.name for slot in slots] or [container.name]
    return list(dict.fromkeys(names))


def _value_changes(snapshot: Snapshot) -> Changes:
    """Return the changes since a snapshot, leaving out tensors that were computed again to the same values."""
    changes = {}
    for container, slots in snapshot.changed().items():
        inner_slots = [slot for slot in slots if slot.container is container]
        if not inner_slots:  # It has changed as a whole.
            changes[container] = slots
        elif differing := [slot for slot in inner_slots if not deep_equal(snapshot.value_at(slot), slot.get())]:
            changes[container] = differing
    return changes


class _Experiment:
    """An experiment watches the result of one model while all that share objects with it are called."""

    def __init__(self, state: PythonState, model: EagerModel, all_models: Sequence[EagerModel]) -> None:
        self._initial = state.initial
        self._model = model
        self._all_models = all_models
        self._examples: Inputs = model.args, model.kwargs
        self._carried_values = {slot: slot.get() for slot in state.carried}
        self._weights = [weight for program in state.programs for weight in mutable_weights(program)]
        self._has_state = any(map(state_of, state.programs))
        tensors = [*self._weights, *tensors_in(list(self._carried_values.values()))]
        self._carried_contents = Snapshot(TensorContents("", tensor) for tensor in tensors)
        self._expected = self._call_on_examples()

    def after_other_size(self, ranges: Ranges) -> list[str]:
        """Return the names of the state through which a call at another size changes the result."""
        if not ranges:
            return []
        leaves = self._model.leaves()
        lengths = {
            (name, axis): limits.neighbours(leaves[name].shape[axis])[0] for (name, axis), limits in ranges.items()
        }
        inputs = with_axes(self._examples, leaves, lengths)
        self._initial.restore()
        is_accepted = _accepts(self._model, inputs)
        self._reset_carried_state()
        return self._culprits() if is_accepted and not self._result_is_unchanged() else []

    def after_other_values(self) -> list[str]:
        """Return the names of the state through which calls on other values change the result, or may do so later."""
        self._initial.restore()
        self._call_all_perturbed(direction=1)
        warm = self._snapshot()  # Caches are filled by now, so what changes from here on keeps changing.
        self._call_all_perturbed(direction=-1)
        changing = _value_changes(warm)
        if not self._result_is_unchanged():
            return self._culprits()
        changing = merge_changes(changing, _value_changes(warm))
        slots = changed_slots(changing)
        if not changing or self._result_ignores(slots, changing, warm):
            return []
        for slot in slots[:_MAX_SUSPECTS]:
            if not self._result_ignores([slot], changing, warm):
                return [slot.name]
        return _names(changing)

    def _reset_carried_state(self) -> None:
        """Reset the state that the programs carry, whose effect on the result is no fault."""
        self._carried_contents.restore()
        for slot, value in self._carried_values.items():
            slot.set(value)

    def _call_on_examples(self) -> list[Any]:
        """Return the results of a call, followed by the carried state that it leaves."""
        try:
            results = call_repeatably(self._model.module, self._examples)
            state = [*self._weights, *tensors_in([slot.get() for slot in self._carried_values])]
            return [*results, *clone_tensors(state)]
        finally:
            self._reset_carried_state()

    def _result_is_unchanged(self) -> bool:
        try:
            return results_agree(self._call_on_examples(), self._expected)
        except Exception:  # A call that eager refuses has no result to get wrong.
            return True

    def _call_all_perturbed(self, direction: int) -> None:
        """Call every model on the most different inputs that it accepts."""
        rounds = 2 if self._has_state else 1  # A second round lets carried state spread into Python objects.
        for model in [*self._all_models] * rounds:
            examples = model.args, model.kwargs
            all_changed = perturbed(examples, direction, integers=True)
            floats_changed = perturbed(examples, direction, integers=False)
            for inputs in (all_changed, floats_changed, examples):
                if _accepts(model, inputs):
                    break
        self._reset_carried_state()

    def _snapshot(self) -> Snapshot:
        """Take a snapshot that includes the objects that the calls have made."""
        return Snapshot(reachable_containers(*(model.module for model in self._all_models)))

    def _culprits(self) -> list[str]:
        """Name the one slot whose first value brings back the first result, or else all that have changed."""
        changes = self._initial.changed()
        current = self._snapshot()
        suspects = [slot for slot in changed_slots(changes) if slot.container in changes]
        for slot in suspects[:_MAX_SUSPECTS]:
            slot.set(self._initial.value_at(slot))
            is_cured = self._result_is_unchanged()
            current.restore()
            if is_cured:
                return [slot.name]
        return _names(changes)

    def _result_ignores(self, slots: list[Slot], changing: Changes, warm: Snapshot) -> bool:
        """Return whether an Unknown in these slots reaches neither the result nor a slot outside `changing`."""
        # A random generator of the process has no slot for an Unknown, but every call is one more draw from it.
        draws_random_numbers = not all(changing.values())
        allowed = set(changed_slots(changing))
        for pattern in _BRANCH_PATTERNS:
            warm.restore()
            unknown = Unknown(pattern)
            for slot in slots:
                slot.set(unknown)
            try:
                results = self._call_on_examples()
            except (Exception, ValueNeeded):
                return False
            if not results_agree(results, self._expected):
                return False
            if not allowed.issuperset(changed_slots(_value_changes(warm))):
                return False
            if not unknown.was_branched_on and not draws_random_numbers:
                break
        return True
