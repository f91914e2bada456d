"""This module draws the SVG chart of `latency.py`, with a bar for each model's lead or loss beside its fastest peer."""

import math
from dataclasses import dataclass
from html import escape

from models import TIMED
from shared import ratio_text

TITLE = "opcarve's speed against the fastest peer on each model"
KEY = "Right of 1× opcarve is faster, left of it slower. Thin lines span the rounds."

# These lengths are in pixels.
WIDTH, MARGIN = 760, 16
AXIS_LEFT, AXIS_RIGHT = 140, 590
HEADER_HEIGHT, PANEL_TITLE_HEIGHT, ROW_HEIGHT, TICKS_HEIGHT = 55, 34, 22, 28
BASELINE = 15
BAR_PADDING = 4

# The chart brings its own background, since a page's theme need not be the one that the browser reports.
STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-weight: 600 } .quiet { fill: #59636e; font-size: 12px } .paper { fill: #ffffff }
.win { fill: #0969da } .loss { fill: #d4570b } .grid { stroke: #d8dee4 } .parity, .range { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .quiet { fill: #9ea7b3 } .paper { fill: #0d1117 }
  .win { fill: #4493f8 } .loss { fill: #f0883e } .grid { stroke: #30363d } .parity, .range { stroke: #e6edf3 }
}
"""


@dataclass(frozen=True)
class Bar:
    label: str
    note: str
    speedup: float | None = None
    range_by_round: tuple[float, float] | None = None
    is_mean: bool = False


class Axis:
    """This axis is logarithmic and centred on 1, so that a loss is as long as the same win."""

    def __init__(self, speedups):
        self._reach = 1.15 * max(abs(math.log(speedup)) for speedup in (1.5, *speedups))

    def x(self, speedup):
        """Return the pixel of a speedup, which is at the end of the axis for one that lies beyond it."""
        position = min(max(math.log(speedup) / self._reach, -1), 1)
        return AXIS_LEFT + (AXIS_RIGHT - AXIS_LEFT) * (1 + position) / 2

    @property
    def ticks(self):
        factors = [1.25, 1.5, 2] if self._reach < 1 else [2**power for power in range(1, 12)]
        return [1, *(tick for factor in factors if math.log(factor) <= self._reach for tick in (factor, 1 / factor))]


def _text(x, y, words, style="", anchor="start"):
    return f'<text x="{x:.1f}" y="{y}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(x1, y1, x2, y2, style):
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" class="{style}"/>'


def _model_bar(row):
    if speedup := row.speedup(row.fastest):
        return Bar(row.name, row.fastest, speedup, row.speedup_range(row.fastest))
    return Bar(row.name, "not measured")


def _bars(group):
    """Return a group's bars, with that of the mean right after the models that it covers."""
    bars = [_model_bar(row) for row in group.rows if row.name in TIMED]
    mean, count = group.mean()
    if count > 1:
        bars.append(Bar("geometric mean", f"of the {count} above", mean, is_mean=True))
    return bars + [_model_bar(row) for row in group.rows if row.name not in TIMED]


def _draw_bar(bar, axis, top):
    style = "title" if bar.is_mean else ""
    yield _text(AXIS_LEFT - 10, top + BASELINE, bar.label, style, "end")
    yield _text(AXIS_RIGHT + 66, top + BASELINE, bar.note, "quiet")
    if bar.speedup:
        left, right = sorted((axis.x(1), axis.x(bar.speedup)))
        height = ROW_HEIGHT - 2 * BAR_PADDING
        box = f'x="{left:.1f}" y="{top + BAR_PADDING}" width="{right - left:.1f}" height="{height}"'
        yield f'<rect {box} class="{"win" if bar.speedup >= 1 else "loss"}"/>'
        yield _text(AXIS_RIGHT + 56, top + BASELINE, ratio_text(bar.speedup), style, "end")
    if bar.range_by_round:
        low, high = bar.range_by_round
        middle = top + ROW_HEIGHT // 2
        yield _line(axis.x(low), middle, axis.x(high), middle, "range")


def _draw_panel(group, bars, axis, top):
    yield _text(MARGIN, top + 24, group.title, "title")
    yield _text(WIDTH - MARGIN, top + 24, group.processor, "quiet", "end")
    bars_top = top + PANEL_TITLE_HEIGHT
    bottom = bars_top + ROW_HEIGHT * len(bars)
    for tick in axis.ticks:
        yield _line(axis.x(tick), bars_top, axis.x(tick), bottom, "parity" if tick == 1 else "grid")
        yield _text(axis.x(tick), bottom + BASELINE, f"{tick:.3g}×" if tick > 1 else f"{tick:.2g}×", "quiet", "middle")
    for index, bar in enumerate(bars):
        yield from _draw_bar(bar, axis, bars_top + index * ROW_HEIGHT)


def chart(groups):
    """Return the SVG document, with a panel for each group. All panels share one axis."""
    panels = [(group, _bars(group)) for group in groups]
    axis = Axis(bar.speedup for _, bars in panels for bar in bars if bar.speedup)
    elements = [_text(MARGIN, 26, TITLE, "title"), _text(MARGIN, 45, KEY, "quiet")]
    height = HEADER_HEIGHT
    for group, bars in panels:
        elements += _draw_panel(group, bars, axis, top=height)
        height += PANEL_TITLE_HEIGHT + ROW_HEIGHT * len(bars) + TICKS_HEIGHT
    size = f'width="{WIDTH}" height="{height}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {height}" role="img">',
        f"<title>{escape(TITLE)}</title>",
        f"<style>{STYLE}</style>",
        f'<rect {size} rx="6" class="paper"/>',
    ]
    return "\n".join([*head, *elements, "</svg>\n"])
