"""Serve every size in a range: where tracing assumed a size away, export the model again at that size.

Each export is a *variant* of its entry. The build holds them all, and a run takes the first whose domain has its sizes.
The sizes that are left over, and that eager takes, are *holes*.

The search works on *points*: the combinations of sizes that `points.py` lists, each known by its number there.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from torch.export import ExportedProgram

from opcarve.capture.export.diagnosis import ExportError
from opcarve.capture.export.other_sizes import capture_at, eager_refusal
from opcarve.capture.export.size_one import dynamic_squeeze, wrong_at_size_one
from opcarve.capture.model import Captured
from opcarve.capture.sizes import AxisRange
from opcarve.errors import InputError, OpcarveError, cause_of
from opcarve.native.frontend.axes import Axis, declare_axes, distinct_sizes
from opcarve.native.frontend.domain import Condition, Domain, domain_of, failed_path
from opcarve.native.frontend.lower import lower
from opcarve.native.frontend.points import points_in
from opcarve.native.frontend.results import mismatch
from opcarve.native.frontend.served_ranges import multiples_served, ranges_without_holes
from opcarve.reference.sizes import lengths_text

log = logging.getLogger(__name__)

MAX_VARIANTS = 16
"""The most exports of one entry, the first included."""
_MAX_FAILED_EXPORTS = 16
_NEAREST_TRIES = 4
"""Of the points on one path, eager is tried at this many that are nearest to the examples."""
_ROUND_TRIES = 3
"""It is also tried at this many with the roundest lengths, chosen among the `_ROUND_AMONG` nearest."""
_ROUND_AMONG = 1 << 14
_ROUNDEST_LENGTH = 64
"""A length is as round as its greatest common divisor with this."""
_MAX_SIZES_SHOWN = 3

PointNumbers = NDArray[np.int64]
Decomposer = Callable[[Captured], ExportedProgram]


@dataclass(frozen=True)
class Coverage:
    """The exports that serve one entry's range, and the sizes that none of them serves."""

    domains: Sequence[Domain]
    """The domain of the entry's first export, and then one for each of `further_variants`."""
    further_variants: Sequence[Captured] = ()
    holes: Sequence[str] = ()
    """Each hole as a user reads it: its sizes, and why no export serves them."""
    hole_free_ranges: Mapping[str, AxisRange] = field(default_factory=dict)
    """If there are holes, smaller ranges without any, by axis."""


@dataclass
class _Hole:
    points: PointNumbers
    witness: int
    """One of the points, at which eager was run and did not fail."""


class _NoVariant(Exception):
    """An export is of no use, for the reason in the text. The same goes for all other sizes that meet `path`."""

    def __init__(self, reason: str, path: Sequence[Condition] = ()) -> None:
        super().__init__(reason)
        self.path = path


def _safe_domain(captured: Captured, decomposed: ExportedProgram, axes: Sequence[Axis]) -> Domain:
    """Return an export's domain, less the sizes of 1 at which the export is wrong without any guard saying so."""
    domain = domain_of(captured, decomposed, axes)
    for axes_at_one in wrong_at_size_one(captured, or_untried=True):
        squeeze = dynamic_squeeze(captured)
        names = [f"{name}:{axis}" for name, axis in axes_at_one]
        domain = domain.without_ones(names, f" (at {squeeze.site})" if squeeze else "")
    return domain


def _independent_axes(captured: Captured, decomposed: ExportedProgram) -> list[Axis]:
    """Return the entry's axes, with a size of its own for each that eager lets vary alone.

    Tracing also ties two axes that are equal by chance, as at `if height == width`.
    """
    axes = declare_axes(captured, decomposed)
    ranges = {
        f"{name}:{axis}": axis_range
        for (name, axis), axis_range in captured.ranges.items()
        if name not in captured.linked
    }
    untied = []
    for axis in axes:
        is_tied = sum(other.size is axis.size for other in axes) > 1
        if axis.name in ranges and is_tied:
            nearby = [length for length in ranges[axis.name].neighbours(axis.length(axis.size.example)) if length > 1]
            if any(eager_refusal(captured, {axis.name: length}) is None for length in nearby):
                untied.append(axis.name)
    return declare_axes(captured, decomposed, untied)


class _Search:
    """Exports a model at the points that no variant serves yet, until every point is served or given up."""

    def __init__(self, captured: Captured, decomposer: Decomposer) -> None:
        self._captured = captured
        self._decomposer = decomposer
        self._decomposed = decomposer(captured)
        self._axes = _independent_axes(captured, self._decomposed)
        self._sizes = distinct_sizes(self._axes)
        self._points = points_in(self._sizes)
        self._domains: list[Domain] = []
        self._further_variants: list[Captured] = []
        self._failed_exports: Counter[bool] = Counter()
        """How many exports have failed, by whether eager took their sizes."""
        self._holes: dict[str, _Hole] = {}
        """The holes by their reasons."""
        self._open = np.arange(self._points.sizes.shape[1])
        """The points that are neither served nor given up."""
        self._served = np.zeros(len(self._open), bool)
        self._paths = np.zeros_like(self._open)
        """A number for each point, equal for two that break the same condition first in every variant.

        They take one path through the model up to there, so one export is likely to serve both."""

    def run(self) -> Coverage:
        self._add_domain(_safe_domain(self._captured, self._decomposed, self._axes))
        if self._captured.module is None:
            self._pass_over_sizes_below_two()
        while len(self._open):
            self._serve_or_give_up(self._next_path())
        if self._captured.fixed_axis_error and not (self._further_variants or self._holes):
            raise InputError(self._captured.fixed_axis_error)
        served = self._points.sizes[:, self._served]
        multiples = multiples_served(self._axes, served)
        domains = [replace(domain, conditions=[*multiples, *domain.conditions]) for domain in self._domains]
        if not self._holes:
            return Coverage(domains, self._further_variants)
        holes = [f"{self._describe(hole)}: {reason}" for reason, hole in self._holes.items()]
        unserved = self._points.sizes[:, np.concatenate([hole.points for hole in self._holes.values()])]
        return Coverage(domains, self._further_variants, holes, ranges_without_holes(self._axes, served, unserved))

    def _add_domain(self, domain: Domain) -> None:
        """Close the points that a new variant serves, and drop those of its conditions that exclude no point."""
        # For each point, the first condition that it breaks, counted from 1; 0 if it meets them all.
        first_broken = np.zeros(self._points.sizes.shape[1], np.int64)
        needed = []
        for condition in domain.conditions:
            excluded = (first_broken == 0) & ~condition.at(self._points.sizes)
            if excluded.any() or not self._points.complete:
                needed.append(condition)
            first_broken[excluded] = len(needed)
        self._domains.append(replace(domain, conditions=needed))
        self._served |= first_broken == 0
        self._open = self._open[first_broken[self._open] != 0]
        _, self._paths = np.unique(self._paths * (len(needed) + 1) + first_broken, return_inverse=True)

    def _pass_over_sizes_below_two(self) -> None:
        """Give up, without counting them as holes, the sizes below 2 that a saved program's own guards exclude.

        A `Dim` that nobody bounded reaches down to 1, though those guards may start it at 2.
        """
        sizes = self._points.sizes[:, self._open]
        for condition in domain_of(self._captured, self._decomposed, self._axes).conditions:
            kept = condition.at(sizes) | (sizes.min(axis=0) > 1)
            self._open = self._open[kept]
            sizes = sizes[:, kept]

    def _next_path(self) -> PointNumbers:
        """Return the open points of one path: first that of the lowest sizes (an empty past), then the commonest."""
        paths = self._paths[self._open]
        lowest_is_open = self._open[0] == 0
        path = paths[0] if lowest_is_open else np.bincount(paths).argmax()
        return self._open[np.flatnonzero(paths == path)]

    def _serve_or_give_up(self, points: PointNumbers) -> None:
        """Export the model at one of a path's points. If that fails, close all the points that would fail alike."""
        candidates = self._candidates(points)
        accepted = (point for point in candidates if eager_refusal(self._captured, self._lengths(point)) is None)
        witness = next(accepted, None)
        # Eager may have refused the examples' values and not the sizes, so export is tried in any case.
        chosen = candidates[0] if witness is None else witness
        try:
            self._add_variant(chosen, eager_takes=witness is not None)
        except _NoVariant as failure:
            for condition in failure.path:
                points = points[condition.at(self._points.sizes[:, points]) | (points == chosen)]
            self._open = np.setdiff1d(self._open, points)
            if witness is not None:
                hole = self._holes.setdefault(str(failure), _Hole(points, witness))
                hole.points = np.union1d(hole.points, points)

    def _candidates(self, points: PointNumbers) -> list[int]:
        """Return the points at which to try eager, the most promising first.

        Near the examples eager is quick, and their values are likeliest to fit. Round sizes suit strides best.
        """
        examples = np.array([[size.example] for size in self._sizes])
        distances = np.abs(self._points.sizes[:, points] - examples).sum(axis=0)
        nearest = points[np.argsort(distances, kind="stable")[:_ROUND_AMONG]]
        lengths = np.array([axis.length(self._points.sizes[axis.size.slot, nearest]) for axis in self._axes])
        roundness = np.log(np.gcd(lengths, _ROUNDEST_LENGTH)).sum(axis=0)
        roundest = nearest[np.argsort(-roundness, kind="stable")[:_ROUND_TRIES]]
        return list(dict.fromkeys([*nearest[:_NEAREST_TRIES].tolist(), *roundest.tolist()]))

    def _lengths(self, point: int) -> dict[str, int]:
        return self._domains[0].lengths_at(self._points.sizes[:, point].tolist())

    def _add_variant(self, point: int, *, eager_takes: bool) -> None:
        lengths = self._lengths(point)
        if self._captured.module is None:
            raise _NoVariant(f"the program was exported for sizes {self._where(lengths)}; build from the module")
        if len(self._domains) >= MAX_VARIANTS or self._failed_exports[eager_takes] >= _MAX_FAILED_EXPORTS:
            raise _NoVariant(
                f"the model needs more than {MAX_VARIANTS} exports, as the first holds only {self._where(lengths)}"
            )
        try:
            variant, domain = self._export_at(lengths)
        except _NoVariant:
            self._failed_exports[eager_takes] += 1
            raise
        self._further_variants.append(variant)
        self._add_domain(domain)

    def _export_at(self, lengths: dict[str, int]) -> tuple[Captured, Domain]:
        """Export the model at these lengths, and make sure that the export can serve as a variant."""
        log.info("exporting again for %s", lengths_text(lengths))
        try:
            variant = capture_at(self._captured, lengths)
            decomposed = self._decomposer(variant)
            domain = _safe_domain(variant, decomposed, self._axes)
            lowered = lower(variant, decomposed, domain=domain)
        except ExportError as error:
            raise _NoVariant(str(error), failed_path(self._captured, self._axes, lengths, error.guards)) from error
        except OpcarveError as error:
            raise _NoVariant(str(error)) from error
        except Exception as error:
            raise _NoVariant(f"the model cannot be decomposed and lowered there: {cause_of(error)}") from error
        if unmet := domain.unmet(lengths):
            raise _NoVariant(f"an export there holds only where {unmet.text}{unmet.location}")
        if lowered.refusals:
            call, reason = next(iter(lowered.refusals.items()))
            raise _NoVariant(f"{call.op} at {call.site}: {reason}" if call else reason, domain.conditions)
        if difference := mismatch(self._captured, variant):
            reason = f"{difference}, whose export holds only {self._where(lengths, variant)}"
            raise _NoVariant(reason, domain.conditions)
        return variant, domain

    def _where(self, lengths: dict[str, int], variant: Captured | None = None) -> str:
        """Name the condition, and its line, at which these lengths leave the path of the examples."""
        unmet = self._domains[0].unmet(lengths)
        assert unmet
        location = unmet.location
        if variant and not location:
            # A branch on size 1 leaves no guard, and shows only in the lines that its other side runs.
            known_sites = {call.site for call in self._captured.calls}
            location = next((f" (at {call.site})" for call in variant.calls if call.site not in known_sites), "")
        return f"where {unmet.text}{location}"

    def _describe(self, hole: _Hole) -> str:
        """Name the lowest sizes of a hole, or only its witness where eager may refuse some of the others."""
        _, first_occurrences = np.unique(self._points.sizes[:, hole.points], axis=1, return_index=True)
        distinct = hole.points[first_occurrences]
        lowest = [self._lengths(point) for point in distinct[:_MAX_SIZES_SHOWN]]
        is_exact = self._points.complete and not any(eager_refusal(self._captured, lengths) for lengths in lowest)
        if not is_exact:
            return f"sizes such as {lengths_text(self._lengths(hole.witness))}"
        shown = "; ".join(map(lengths_text, lowest))
        hidden = len(distinct) - len(lowest)
        return f"{shown} and {hidden:,} more" if hidden else shown


def find_coverage(captured: Captured, decomposer: Decomposer) -> Coverage:
    """Export an entry as often as its range needs. `decomposer` gives the decomposed program of any export."""
    if not declare_axes(captured, decomposer(captured)):
        return Coverage([Domain()])
    return _Search(captured, decomposer).run()
