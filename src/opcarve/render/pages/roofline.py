"""The geometry of the roofline chart: arithmetic rate against arithmetic for each byte, both logarithmic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opcarve.common.records.report import KernelSpeed, Timing

WIDTH, HEIGHT = 420, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, WIDTH - 16, 14, HEIGHT - 42


@dataclass(frozen=True)
class Axis:
    """From `10**low` at the pixel `start` to `10**high` at `end`."""

    low: float
    high: float
    start: int
    end: int

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (math.log10(value) - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        powers = range(math.ceil(self.low), math.floor(self.high) + 1)
        return [(self.at(10.0**power), f"{10.0**power:,g}") for power in powers]


@dataclass(frozen=True)
class Dot:
    kernel: KernelSpeed
    rank: int
    x: float
    y: float
    radius: float


@dataclass(frozen=True)
class Chart:
    across: Axis
    up: Axis
    roof: tuple[tuple[float, float], ...]
    """Where it enters the chart, where it turns flat, and where it leaves."""
    dots: tuple[Dot, ...]
    """The largest first, so that none hides a smaller one."""
    disturbed: bool
    """Something passed the peak, or whole runs took far longer than their steps, which a short pause misses."""
    width: int = WIDTH
    height: int = HEIGHT

    @property
    def slope_degrees(self) -> float:
        (x0, y0), (x1, y1), _ = self.roof
        return round(math.degrees(math.atan2(y1 - y0, x1 - x0)), 1)


def _axis(values: Sequence[float], start: int, end: int) -> Axis:
    return Axis(math.log10(min(values) / 2), math.log10(max(values) * 2), start, end)


def chart(timing: Timing) -> Chart:
    """A kernel that only moves data, or whose arithmetic has no formula, has no place on it."""
    peak, rate = timing.roofline.peak_gflops, timing.roofline.working_set_gb_per_s
    ridge, total = peak / rate, sum(each.milliseconds for each in timing.kernels)
    points = [
        (kernel, rank, kernel.flops / kernel.bytes_moved, kernel.flops / kernel.milliseconds / 1e6)
        for rank, kernel in enumerate(timing.kernels, 1)
        if kernel.flops and kernel.bytes_moved and kernel.milliseconds
    ]
    across = _axis([ridge / 10, ridge * 4, *(point[2] for point in points)], _LEFT, _RIGHT)
    up = _axis([peak / 10, peak, *(point[3] for point in points)], _BOTTOM, _TOP)
    entry = max(10.0**across.low, 10.0**up.low / rate)
    roof = (across.at(entry), up.at(entry * rate)), (across.at(ridge), up.at(peak)), (across.end, up.at(peak))
    dots = tuple(
        Dot(kernel, rank, across.at(x), up.at(y), round(3.5 + 15 * math.sqrt(kernel.milliseconds / total), 1))
        for kernel, rank, x, y in points
    )
    above_peak = any(gflops > 1.15 * peak for kernel, _, _, gflops in points if "int8" not in kernel.kind)
    disturbed = above_peak or timing.milliseconds > 1.3 * total + 0.1
    return Chart(across, up, roof, dots, disturbed)
