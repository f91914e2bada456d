"""Serve every size in a range: where tracing assumed a size away, export the model again at that size.

Each export is a *variant* of its entry. The build holds them all, and a run takes the first whose domain has its sizes.
The sizes that are left over, and that eager takes, are *holes*.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from opcarve.capture.export.diagnosis import ExportError
from opcarve.capture.export.other_sizes import capture_at, eager_refusal
from opcarve.capture.export.size_one import dynamic_squeeze, wrong_at_size_one
from opcarve.capture.model import Captured
from opcarve.capture.pipeline import export_with_shared_state
from opcarve.capture.sizes import AxisRange
from opcarve.errors import InputError, OpcarveError, cause_of
from opcarve.native.frontend.axes import Axis, declare_axes
from opcarve.native.frontend.decompose import decompose
from opcarve.native.frontend.domain import Condition, Domain, domain_of, failed_path
from opcarve.native.frontend.lower import Lowered, lower
from opcarve.native.frontend.points import points_in
from opcarve.native.frontend.results import mismatch, varying_results
from opcarve.native.frontend.served_ranges import multiples_served, ranges_without_holes
from opcarve.native.frontend.state import State
from opcarve.reference.sizes import lengths_text

log = logging.getLogger(__name__)

MAX_VARIANTS = 16
"""Of one entry, the first export included."""
_MAX_FAILED_EXPORTS = 16
_NEAREST_TRIES = 4
_ROUND_TRIES = 3
_ROUND_AMONG = 1 << 14
"""Of the sizes that take one path, eager is tried at the nearest to the examples, and at the roundest of this many."""
_SHOWN = 3

PointNumbers = NDArray[np.int64]


@dataclass(frozen=True)
class Coverage:
    """How one entry's range is served."""

    domains: Sequence[Domain]
    """That of the entry's own program, and then one for each of `others`."""
    others: Sequence[Captured] = ()
    holes: Sequence[str] = ()
    hole_free_ranges: Mapping[str, AxisRange] = field(default_factory=dict)


@dataclass
class _Hole:
    points: PointNumbers
    taken: int
    """One of them at which eager was run, and did not fail."""


class _NoVariant(Exception):
    """An export is of no use, for the reason in the text. So is one at any other sizes that meet the `path`."""

    def __init__(self, reason: str, path: Sequence[Condition] = ()) -> None:
        super().__init__(reason)
        self.path = path


def _domain(captured: Captured, axes: Sequence[Axis]) -> Domain:
    domain = domain_of(captured, decompose(captured.program, captured.calls), axes)
    for ones in wrong_at_size_one(captured, or_untried=True):
        squeeze = dynamic_squeeze(captured)
        names = [f"{name}:{axis}" for name, axis in ones]
        domain = domain.without_ones(names, f" (at {squeeze.site})" if squeeze else "")
    return domain


def _axes(captured: Captured) -> list[Axis]:
    """Tracing also ties two axes that are equal by chance, at `if height == width`. Eager tells those apart."""
    program = decompose(captured.program, captured.calls)
    axes = declare_axes(captured, program)
    limits = {f"{name}:{axis}": each for (name, axis), each in captured.ranges.items() if name not in captured.linked}
    apart = []
    for axis in axes:
        if axis.name in limits and sum(other.size is axis.size for other in axes) > 1:
            nearby = [length for length in limits[axis.name].neighbours(axis.length(axis.size.example)) if length > 1]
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
        self._failed_exports: Counter[bool] = Counter()
        """By whether eager took the sizes."""
        self._holes: dict[str, _Hole] = {}
        """By their reasons."""
        self._open = np.arange(self._points.sizes.shape[1])
        """The points that are neither served nor given up."""
        self._served = np.zeros(len(self._open), bool)
        self._paths = np.zeros_like(self._open)
        """Equal for two open points that break the same condition first in every variant. They take one path through
        the model up to there, and are likely to be served by one export."""

    def _add(self, domain: Domain) -> None:
        broken = np.zeros(self._points.sizes.shape[1], np.int64)
        needed = []
        for condition in domain.conditions:
            newly = (broken == 0) & ~condition.at(self._points.sizes)
            if newly.any() or not self._points.complete:
                needed.append(condition)
            broken[newly] = len(needed)
        self._domains.append(replace(domain, conditions=needed))
        self._served |= broken == 0
        self._open = self._open[broken[self._open] != 0]
        self._paths = np.unique(self._paths * (len(needed) + 1) + broken, return_inverse=True)[1]

    def _next_path(self) -> PointNumbers:
        """The open points of one path: that of the lowest sizes, such as an empty past, and then the commonest."""
        paths = self._paths[self._open]
        path = paths[0] if self._open[0] == 0 else np.bincount(paths).argmax()
        return self._open[np.flatnonzero(paths == path)]

    def _lengths(self, point: int) -> dict[str, int]:
        return self._domains[0].lengths_at(self._points.sizes[:, point].tolist())

    def _to_try(self, points: PointNumbers) -> list[int]:
        """Near the examples eager is quick and their values are likeliest to fit. Round sizes suit strides best."""
        examples = np.array([[size.example] for size in self._whole])
        distances = np.abs(self._points.sizes[:, points] - examples).sum(axis=0)
        nearest = points[np.argsort(distances, kind="stable")[:_ROUND_AMONG]]
        lengths = np.array([axis.length(self._points.sizes[axis.size.slot, nearest]) for axis in self._axes])
        roundness = np.log(np.gcd(lengths, 64)).sum(axis=0)
        roundest = nearest[np.argsort(-roundness, kind="stable")[:_ROUND_TRIES]]
        return list(dict.fromkeys([*nearest[:_NEAREST_TRIES].tolist(), *roundest.tolist()]))

    def _variant(self, lengths: dict[str, int]) -> tuple[Captured, Domain]:
        log.info("exporting again for %s", lengths_text(lengths))
        try:
            variant = capture_at(self._captured, lengths)
            domain = _domain(variant, self._axes)
            lowered = lower(variant, domain=domain)
        except ExportError as error:
            raise _NoVariant(str(error), failed_path(self._captured, self._axes, lengths, error.guards)) from error
        except OpcarveError as error:
            raise _NoVariant(str(error)) from error
        except Exception as error:
            raise _NoVariant(f"the model cannot be decomposed and lowered there: {cause_of(error)}") from error
        if unmet := domain.unmet(lengths):
            raise _NoVariant(f"an export there holds only where {unmet.text}{unmet.location}")
        for call, reason in lowered.refusals.items():
            raise _NoVariant(f"{call.op} at {call.site}: {reason}" if call else reason, domain.conditions)
        if difference := mismatch(self._captured, variant):
            raise _NoVariant(
                f"{difference}, whose export holds only {self._where(lengths, variant)}", domain.conditions
            )
        return variant, domain

    def _where(self, lengths: dict[str, int], variant: Captured | None = None) -> str:
        """The condition, and its line, at which these lengths leave the path of the examples."""
        unmet = self._domains[0].unmet(lengths)
        assert unmet
        # A branch on size 1 leaves no guard, and shows only in the lines that the other side of it runs.
        known = {call.site for call in self._captured.calls}
        new_lines = [f" (at {call.site})" for call in variant.calls if call.site not in known] if variant else []
        return f"where {unmet.text}{unmet.location or ''.join(new_lines[:1])}"

    def _export_for(self, point: int, *, eager_takes: bool) -> None:
        lengths = self._lengths(point)
        if self._captured.module is None:
            raise _NoVariant(f"the program was exported for sizes {self._where(lengths)}; build from the module")
        if len(self._domains) >= MAX_VARIANTS or self._failed_exports[eager_takes] >= _MAX_FAILED_EXPORTS:
            raise _NoVariant(
                f"the model needs more than {MAX_VARIANTS} exports, as the first holds only {self._where(lengths)}"
            )
        try:
            variant, domain = self._variant(lengths)
        except _NoVariant:
            self._failed_exports[eager_takes] += 1
            raise
        self._others.append(variant)
        self._add(domain)

    def _fill(self, points: PointNumbers) -> None:
        tries = self._to_try(points)
        taken = next((point for point in tries if eager_refusal(self._captured, self._lengths(point)) is None), None)
        # Eager may have refused the examples' values and not the sizes, so export is tried in any case.
        chosen = tries[0] if taken is None else taken
        try:
            self._export_for(chosen, eager_takes=taken is not None)
        except _NoVariant as failure:
            for condition in failure.path:
                points = points[condition.at(self._points.sizes[:, points]) | (points == chosen)]
            self._open = np.setdiff1d(self._open, points)
            if taken is not None:
                hole = self._holes.setdefault(str(failure), _Hole(points, taken))
                hole.points = np.union1d(hole.points, points)

    def _pass_over_sizes_below_two(self) -> None:
        """A `Dim` that nobody bounded reaches down to 1, though its program's own guards may start it at 2."""
        captured, sizes = self._captured, self._points.sizes[:, self._open]
        own = domain_of(captured, decompose(captured.program, captured.calls), self._axes)
        for condition in own.conditions:
            kept = condition.at(sizes) | (sizes.min(axis=0) > 1)
            self._open, sizes = self._open[kept], sizes[:, kept]

    def _describe(self, hole: _Hole) -> str:
        """The lowest sizes of a hole. Where its path was not traced, eager may refuse some of them."""
        distinct = hole.points[np.unique(self._points.sizes[:, hole.points], axis=1, return_index=True)[1]]
        lowest = [self._lengths(point) for point in distinct[:_SHOWN]]
        is_exact = self._points.complete and not any(eager_refusal(self._captured, lengths) for lengths in lowest)
        if not is_exact:
            return f"sizes such as {lengths_text(self._lengths(hole.taken))}"
        shown = "; ".join(map(lengths_text, lowest))
        return f"{shown} and {len(distinct) - _SHOWN:,} more" if len(distinct) > _SHOWN else shown

    def run(self) -> Coverage:
        self._add(_domain(self._captured, self._axes))
        if self._captured.module is None:
            self._pass_over_sizes_below_two()
        while len(self._open):
            self._fill(self._next_path())
        if self._captured.fixed_axis_error and not (self._others or self._holes):
            raise InputError(self._captured.fixed_axis_error)
        served = self._points.sizes[:, self._served]
        multiples = multiples_served(self._axes, served)
        domains = [replace(domain, conditions=[*multiples, *domain.conditions]) for domain in self._domains]
        if not self._holes:
            return Coverage(domains, self._others)
        holes = [f"{self._describe(hole)}: {reason}" for reason, hole in self._holes.items()]
        unserved = self._points.sizes[:, np.concatenate([hole.points for hole in self._holes.values()])]
        return Coverage(domains, self._others, holes, ranges_without_holes(self._axes, served, unserved))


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
        for name, coverage in coverages.items():
            lowered[name].domain = coverage.domains[0]
    else:
        lowered = _lower_variants(entries, coverages)
    for name, coverage in coverages.items():
        lowered[name].holes, lowered[name].hole_free_ranges = coverage.holes, coverage.hole_free_ranges
    return lowered


def _lower_variants(entries: Mapping[str, Captured], coverages: Mapping[str, Coverage]) -> dict[str, Lowered]:
    graphs = dict(entries)
    for name, coverage in coverages.items():
        graphs |= zip(_keys(name, coverage), [entries[name], *coverage.others], strict=True)
    graphs = export_with_shared_state(graphs)
    state = _state_of(graphs)
    lowered = {}
    for name, coverage in coverages.items():
        varying = varying_results([graphs[key] for key in _keys(name, coverage)])
        for key, domain in zip(_keys(name, coverage), coverage.domains, strict=True):
            lowered[key] = lower(graphs[key], state, domain, varying)
            lowered[key].variant_of = None if key == name else name
    return {key: lowered[key] for key in graphs}
