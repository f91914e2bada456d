"""The SVG chart of `latency.py`: a bar for each model, from level with the fastest peer to opcarve's lead or loss."""

import math
from html import escape

from latency_results import times
from models import MODELS

WIDTH, LEFT, RIGHT, ROW = 760, 140, 590, 22
# The chart brings its own background, since a page's theme need not be the one that the browser reports.
STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-weight: 600 } .quiet { fill: #59636e; font-size: 12px } .paper { fill: #ffffff }
.win { fill: #0969da } .loss { fill: #d4570b } .grid { stroke: #d8dee4 } .level, .range { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .quiet { fill: #9ea7b3 } .paper { fill: #0d1117 }
  .win { fill: #4493f8 } .loss { fill: #f0883e } .grid { stroke: #30363d } .level, .range { stroke: #e6edf3 }
}
"""


def _text(x, y, words, style="", anchor="start"):
    return f'<text x="{x:.1f}" y="{y}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(x1, y1, x2, y2, style):
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" class="{style}"/>'


def _bars(group):
    """Each bar's label, ratio, range over the rounds and note. The mean follows the models that it covers."""

    def bar(row):
        ratio = row.speedup(row.fastest)
        return row.name, ratio, ratio and row.speedup_range(row.fastest), row.fastest if ratio else "not measured"

    mean, count = group.mean()
    return [
        *(bar(row) for row in group.rows if row.name in MODELS),
        *([("geometric mean", mean, None, f"of the {count} above")] if count > 1 else []),
        *(bar(row) for row in group.rows if row.name not in MODELS),
    ]


def chart(groups):
    panels = [(group, _bars(group)) for group in groups]
    ratios = [ratio for _, bars in panels for _, ratio, _, _ in bars if ratio]
    # On a logarithmic axis centred on 1, a loss is as long as the same win.
    reach = 1.15 * max([math.log(1.5), *(abs(math.log(ratio)) for ratio in ratios)])
    steps = [1.25, 1.5, 2] if reach < 1 else [2**power for power in range(1, 12)]
    ticks = [1, *(tick for step in steps if math.log(step) <= reach for tick in (step, 1 / step))]

    def x(ratio):
        return LEFT + (RIGHT - LEFT) * (1 + min(max(math.log(ratio) / reach, -1), 1)) / 2

    title = "opcarve's speed against the fastest peer on each model"
    key = "Right of 1× opcarve is faster, left of it slower. Thin lines span the rounds."
    parts, y = [_text(16, 26, title, "title"), _text(16, 45, key, "quiet")], 55
    for group, bars in panels:
        parts += [_text(16, y + 24, group.title, "title"), _text(WIDTH - 16, y + 24, group.processor, "quiet", "end")]
        y += 34
        bottom = y + ROW * len(bars)
        for tick in ticks:
            parts.append(_line(x(tick), y, x(tick), bottom, "level" if tick == 1 else "grid"))
            parts.append(_text(x(tick), bottom + 15, f"{tick:.3g}×" if tick > 1 else f"{tick:.2g}×", "quiet", "middle"))
        for label, ratio, span, note in bars:
            weight = "title" if ratio and not span else ""
            parts += [_text(LEFT - 10, y + 15, label, weight, "end"), _text(RIGHT + 66, y + 15, note, "quiet")]
            if ratio:
                start, end = sorted((x(1), x(ratio)))
                box = f'x="{start:.1f}" y="{y + 4}" width="{end - start:.1f}" height="{ROW - 8}"'
                parts.append(f'<rect {box} class="{"win" if ratio >= 1 else "loss"}"/>')
                parts.append(_text(RIGHT + 56, y + 15, times(ratio), weight, "end"))
            if span:
                parts.append(_line(x(span[0]), y + ROW // 2, x(span[1]), y + ROW // 2, "range"))
            y += ROW
        y += 28
    size = f'width="{WIDTH}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y}" role="img">'
    paper = f'<rect {size} rx="6" class="paper"/>'
    return "\n".join([head, f"<title>{escape(title)}</title>", f"<style>{STYLE}</style>", paper, *parts, "</svg>\n"])
