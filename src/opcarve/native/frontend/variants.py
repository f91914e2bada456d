"""Serve every size in a range: where tracing assumed a size away, export the model again at that size.

Each export is a *variant* of its entry. The build holds them all, and a run takes the first whose domain has its sizes.
The sizes that are left over are *holes*.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from opcarve.capture.entries import sharing_state
from opcarve.capture.model import Captured
from opcarve.capture.other_sizes import capture_at, eager_refusal
from opcarve.capture.size_one import wrong_at_size_one
from opcarve.errors import InputError, OpcarveError, cause_of
from opcarve.native.frontend.axes import Axis, declare_axes
from opcarve.native.frontend.decompose import decompose
from opcarve.native.frontend.domain import Domain, domain_of
from opcarve.native.frontend.lower import Lowered, lower
from opcarve.native.frontend.points import points_in
from opcarve.native.frontend.results import mismatch, varying_results
from opcarve.native.frontend.state import State
from opcarve.reference.sizes import lengths_text

log = logging.getLogger(__name__)

MAX_VARIANTS = 16
"""Of one entry, the first export included."""
_MAX_FAILURES = 16
_EAGER_TRIES = 6
"""At how many sizes of a hole eager is tried."""
_SHOWN = 3
_FIXED_TWICE = 2


@dataclass(frozen=True)
class Coverage:
    """How one entry's range is served."""

    domains: Sequence[Domain]
    """That of the entry's own program, and then one for each of `others`."""
    others: Sequence[Captured] = ()
    holes: Sequence[str] = ()


class _NoVariant(Exception):
    """The text says why a hole stays one."""


def _domain(captured: Captured, axes: Sequence[Axis]) -> Domain:
    domain = domain_of(captured, decompose(captured.program, captured.calls), axes)
    for ones in wrong_at_size_one(captured, or_untried=True):
        domain = domain.without_ones([f"{name}:{axis}" for name, axis in ones])
    return domain


def _axes(captured: Captured) -> list[Axis]:
    """Tracing also ties two axes that are equal by chance, at `if height == width`. Eager tells those apart."""
    program = decompose(captured.program, captured.calls)
    axes = declare_axes(captured, program)
    limits = {f"{name}:{axis}": each for (name, axis), each in captured.ranges.items() if name not in captured.linked}
    apart = []
    for axis in axes:
        if axis.name in limits and sum(other.size is axis.size for other in axes) > 1:
            (low, high), length = limits[axis.name], axis.length(axis.size.example)
            nearby = [each for each in (length + 1, length - 1) if max(low, 2) <= each <= high]
            if any(eager_refusal(captured, {axis.name: each}) is None for each in nearby):
                apart.append(axis.name)
    return declare_axes(captured, program, apart)


class _Search:
    def __init__(self, captured: Captured) -> None:
        self._captured, self._axes = captured, _axes(captured)
        self._whole = sorted({axis.size for axis in self._axes}, key=lambda size: size.slot)
        self._points = points_in(self._whole)
        self._domains: list[Domain] = []
        self._others: list[Captured] = []
        self._holes: list[str] = []
        self._open = np.arange(self._points.sizes.shape[1])
        """The points that are neither served nor given up."""
        self._paths = np.zeros_like(self._open)
        """Equal for two open points that break the same condition first in every variant. They take one path through
        the model up to there, and are likely to be served by one export."""
        self._lacks_what_eager_takes = False

    def _add(self, domain: Domain) -> None:
        broken = np.zeros(self._points.sizes.shape[1], np.int64)
        needed = []
        for condition in domain.conditions:
            newly = (broken == 0) & ~condition.at(self._points.sizes)
            if newly.any() or not self._points.complete:
                needed.append(condition)
            broken[newly] = len(needed)
        self._domains.append(replace(domain, conditions=needed))
        self._open = self._open[broken[self._open] != 0]
        self._paths = np.unique(self._paths * (len(needed) + 1) + broken, return_inverse=True)[1]

    def _next_hole(self) -> NDArray[np.int64]:
        """The one with the lowest sizes, such as an empty past, and after that the largest."""
        paths = self._paths[self._open]
        path = paths[0] if self._open[0] == 0 else np.bincount(paths).argmax()
        return self._open[np.flatnonzero(paths == path)]

    def _lengths(self, point: int) -> dict[str, int]:
        return self._domains[0].lengths_at(self._points.sizes[:, point].tolist())

    def _to_try(self, hole: NDArray[np.int64]) -> list[dict[str, int]]:
        """Near the examples, where eager is quick and the examples' values are likeliest to fit."""
        examples = np.array([[size.example] for size in self._whole])
        distances = np.abs(self._points.sizes[:, hole] - examples).sum(axis=0)
        return [self._lengths(point) for point in hole[np.argsort(distances, kind="stable")[:_EAGER_TRIES]]]

    def _variant(self, lengths: dict[str, int]) -> tuple[Captured, Domain]:
        log.info("exporting again for %s", lengths_text(lengths))
        try:
            variant = capture_at(self._captured, lengths)
            domain = _domain(variant, self._axes)
            lowered = lower(variant, domain=domain)
        except OpcarveError as error:
            raise _NoVariant(str(error)) from error
        except Exception as error:
            raise _NoVariant(f"the model cannot be decomposed and lowered there: {cause_of(error)}") from error
        for call, reason in lowered.refusals.items():
            raise _NoVariant(f"{call.op} at {call.site}: {reason}" if call else reason)
        if difference := mismatch(self._captured, variant):
            raise _NoVariant(difference)
        if unmet := domain.unmet(lengths):
            raise _NoVariant(f"an export there holds only where {unmet.text}")
        return variant, domain

    def _give_up(self, hole: NDArray[np.int64], reason: str) -> None:
        distinct = np.unique(self._points.sizes[:, hole], axis=1).T
        shown = "; ".join(lengths_text(self._domains[0].lengths_at(each)) for each in distinct[:_SHOWN].tolist())
        if not self._points.complete:
            shown = f"sizes such as {shown}"
        elif len(distinct) > _SHOWN:
            shown += f" and {len(distinct) - _SHOWN:,} more"
        self._holes.append(f"{shown}: {reason}")
        self._open = np.setdiff1d(self._open, hole)

    def _fill(self, hole: NDArray[np.int64]) -> None:
        tries = self._to_try(hole)
        if self._captured.module is None:
            unmet = self._domains[0].unmet(tries[0])
            assert unmet
            self._give_up(hole, f"the program was exported for sizes where {unmet.text}; build from the module")
            return
        taken = next((each for each in tries if eager_refusal(self._captured, each) is None), None)
        try:
            # Eager may have refused the examples' values and not the sizes, so export is tried in any case.
            variant, domain = self._variant(taken or tries[0])
        except _NoVariant as cause:
            if taken:
                self._lacks_what_eager_takes = True
                self._give_up(hole, str(cause))
            else:
                self._open = np.setdiff1d(self._open, hole)
            return
        self._others.append(variant)
        self._add(domain)

    def _is_hopeless(self) -> bool:
        """Whether every export so far has fixed an axis that has more lengths than an entry may have variants."""
        above_one = [domain for domain in self._domains if all(size.high > 1 for size in domain.sizes)]
        return len(above_one) >= _FIXED_TWICE and any(
            size.high - size.low >= MAX_VARIANTS
            and all(each.sizes[size.slot].low == each.sizes[size.slot].high for each in above_one)
            for size in self._whole
        )

    def run(self) -> Coverage:
        self._add(_domain(self._captured, self._axes))
        while len(self._open):
            exhausted = len(self._domains) >= MAX_VARIANTS or len(self._holes) >= _MAX_FAILURES
            if exhausted or (self._captured.narrowed and self._is_hopeless()):
                self._lacks_what_eager_takes = True
                self._give_up(self._open, f"past the limit of {MAX_VARIANTS} exports; narrow --dynamic")
            else:
                self._fill(self._next_hole())
        if self._captured.narrowed and (self._lacks_what_eager_takes or not self._others):
            raise InputError(self._captured.narrowed)
        return Coverage(self._domains, self._others, self._holes)


_found: WeakKeyDictionary[Captured, Coverage] = WeakKeyDictionary()


def coverage_of(captured: Captured) -> Coverage:
    if captured not in _found:
        dynamic = declare_axes(captured, decompose(captured.program, captured.calls))
        _found[captured] = _Search(captured).run() if dynamic else Coverage([Domain()])
    return _found[captured]


def _keys(entry: str, coverage: Coverage) -> Iterator[str]:
    """No entry's own name has a `#`."""
    return (f"{entry}#{number}" if number else entry for number in range(len(coverage.domains)))


def _state_of(graphs: Mapping[str, Captured]) -> State:
    return State(decompose(each.program, each.calls) for each in graphs.values())


def lower_entries(entries: Mapping[str, Captured]) -> dict[str, Lowered]:
    """Each entry under its name, and after them all the other variants, whose `variant_of` names their entry."""
    state = _state_of(entries)
    lowered = {name: lower(captured, state) for name, captured in entries.items()}
    if any(each.refusals for each in lowered.values()):
        return lowered
    coverages = {name: coverage_of(captured) for name, captured in entries.items()}
    if not any(coverage.others for coverage in coverages.values()):
        return {
            name: replace(each, domain=coverages[name].domains[0], holes=coverages[name].holes)
            for name, each in lowered.items()
        }
    graphs = dict(entries)
    for name, coverage in coverages.items():
        graphs |= zip(_keys(name, coverage), [entries[name], *coverage.others], strict=True)
    graphs = sharing_state(graphs)
    state = _state_of(graphs)
    for name, coverage in coverages.items():
        varying = varying_results([graphs[key] for key in _keys(name, coverage)])
        for key, domain in zip(_keys(name, coverage), coverage.domains, strict=True):
            lowered[key] = lower(graphs[key], state, domain, varying)
            lowered[key].variant_of = None if key == name else name
        lowered[name].holes = coverage.holes
    return lowered
