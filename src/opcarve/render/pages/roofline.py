"""This module lays out the roofline chart, which plots each kernel's GFLOPS against its arithmetic intensity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opcarve.common.records.report import KernelSpeed, Timing

_WIDTH, _HEIGHT = 420, 340
_LEFT, _RIGHT = 46, _WIDTH - 16
_TOP, _BOTTOM = 14, _HEIGHT - 42
_SMALLEST_RADIUS = 3.5
_RADIUS_OF_WHOLE_RUN = 15

_PEAK_TOLERANCE = 1.15
"""A float kernel cannot pass the peak, so one that does by this factor shows that the peak was measured too low."""
_RUN_TOLERANCE, _RUN_OVERHEAD_MS = 1.3, 0.1
"""A run that outlasts its kernels by more than this was interrupted: the fastest time of a short step escapes that."""


@dataclass(frozen=True)
class Axis:
    """A logarithmic axis runs from `10**low` at the pixel `start` to `10**high` at the pixel `end`."""

    low: float
    high: float
    start: int
    end: int

    def pixel(self, value: float) -> float:
        """Return where a value lies on the axis."""
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Return the pixel and the label of each power of ten on the axis."""
        powers = range(math.ceil(self.low), math.floor(self.high) + 1)
        return [(self.pixel(10.0**power), f"{10.0**power:,g}") for power in powers]


@dataclass(frozen=True)
class Dot:
    """A dot stands for a kernel, and its area grows with the kernel's share of the time."""

    kernel: KernelSpeed
    rank: int
    x: float
    y: float
    radius: float


@dataclass(frozen=True)
class Chart:
    """A chart holds all that the template draws, in pixels."""

    x_axis: Axis
    y_axis: Axis
    roof: tuple[tuple[float, float], ...]
    """These are the points at which the roof enters the chart, turns flat, and leaves."""
    dots: tuple[Dot, ...]
    """The largest comes first, so that none hides a smaller one."""
    disturbed: bool
    """This is true if the measurements contradict one another, as they do on a busy machine."""
    width: int = _WIDTH
    height: int = _HEIGHT

    @property
    def slope_degrees(self) -> float:
        """Return the angle of the roof's memory-bound part, along which its label is written."""
        (x0, y0), (x1, y1), _ = self.roof
        return round(math.degrees(math.atan2(y1 - y0, x1 - x0)), 1)


class _Point(NamedTuple):
    kernel: KernelSpeed
    rank: int
    flops_per_byte: float
    gflops: float


def _points(timing: Timing) -> list[_Point]:
    """Return the kernels that can be plotted, which leaves out those that only move data or have no FLOP count."""
    return [
        _Point(kernel, rank, kernel.flops / kernel.bytes_moved, kernel.flops / kernel.milliseconds / 1e6)
        for rank, kernel in enumerate(timing.kernels, 1)
        if kernel.flops and kernel.bytes_moved and kernel.milliseconds
    ]


def _axis_around(values: Sequence[float], start: int, end: int) -> Axis:
    return Axis(math.log10(min(values) / 2), math.log10(max(values) * 2), start, end)


def _is_disturbed(timing: Timing, points: Sequence[_Point], kernels_ms: float) -> bool:
    float_rates = [point.gflops for point in points if "int8" not in point.kernel.kind]
    passes_peak = max(float_rates, default=0) > _PEAK_TOLERANCE * timing.roofline.peak_gflops
    return passes_peak or timing.milliseconds > _RUN_TOLERANCE * kernels_ms + _RUN_OVERHEAD_MS


def chart(timing: Timing) -> Chart:
    """Return the chart of a timed build, with axes that take in every kernel and the ridge of the roof."""
    peak, bandwidth = timing.roofline.peak_gflops, timing.roofline.working_set_gb_per_s
    ridge = peak / bandwidth
    points = _points(timing)
    x_axis = _axis_around([ridge / 10, ridge * 4, *(point.flops_per_byte for point in points)], _LEFT, _RIGHT)
    y_axis = _axis_around([peak / 10, peak, *(point.gflops for point in points)], _BOTTOM, _TOP)
    # The slope enters through the left edge or through the bottom one.
    first_intensity = max(10.0**x_axis.low, 10.0**y_axis.low / bandwidth)
    roof = (
        (x_axis.pixel(first_intensity), y_axis.pixel(first_intensity * bandwidth)),
        (x_axis.pixel(ridge), y_axis.pixel(peak)),
        (x_axis.end, y_axis.pixel(peak)),
    )
    kernels_ms = sum(kernel.milliseconds for kernel in timing.kernels)
    dots = []
    for point in points:
        radius = _SMALLEST_RADIUS + _RADIUS_OF_WHOLE_RUN * math.sqrt(point.kernel.milliseconds / kernels_ms)
        x, y = x_axis.pixel(point.flops_per_byte), y_axis.pixel(point.gflops)
        dots.append(Dot(point.kernel, point.rank, x, y, round(radius, 1)))
    return Chart(x_axis, y_axis, roof, tuple(dots), _is_disturbed(timing, points, kernels_ms))
