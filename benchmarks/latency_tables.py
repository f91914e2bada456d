"""This module writes the results of `latency.py` as a summary for the terminal, and as Markdown tables."""

import math
from collections.abc import Callable
from typing import NamedTuple

from models import UNTUNED
from shared import range_text, ratio_text, table_header, table_row

from opcarve.benchmarking.peer import PEERS
from opcarve.common.records.bench import OURS
from opcarve.render.formatting import byte_size, duration

EMPTY = "–"


class Cost(NamedTuple):
    """A cost is a figure other than latency, which a table gives for opcarve and for one peer."""

    title: str
    field: str
    peer: str
    format: Callable[[float], str]


COSTS = (
    Cost("Cold start", "cold_start_ms", "onnxruntime", duration),
    Cost("Peak memory", "peak_rss_bytes", "onnxruntime", byte_size),
    Cost("Code", "code_bytes", "onnxruntime", byte_size),
    Cost("Error", "max_error", "onnxruntime", "{:.1e}".format),
    Cost("Build", "preparation_s", "aoti", "{:.1f} s".format),
)


def _speedup_text(speedup):
    if speedup is None:
        return EMPTY
    return ratio_text(speedup) + (" slower" if round(speedup, 2) < 1 else "")


def _means_text(group):
    """Return a few sentences on the geometric means, or nothing if there are too few models for one."""
    fastest_mean, fastest_count = group.mean()
    if fastest_count < 2:
        return ""
    means = f"{ratio_text(fastest_mean)} against the fastest peer ({fastest_count} models)"
    onnxruntime_mean, onnxruntime_count = group.mean("onnxruntime")
    if onnxruntime_count > 1:
        means = f"{ratio_text(onnxruntime_mean)} against onnxruntime ({onnxruntime_count} models), {means}"
    text = f"Geometric mean: {means}. For {group.undecided} of these, the range by round crosses 1."
    untuned_mean, untuned_count = group.mean(models=UNTUNED)
    if untuned_count > 1:
        text += f" Over {untuned_count} models that were not tuned on, it is {ratio_text(untuned_mean)}."
    return text


def _summary_line(row):
    if not row.latency(OURS):
        return f"  {row.name:17}not measured: {row.figure(OURS, 'reason')}"
    line = f"  {row.name:17}{duration(row.latency(OURS)):>9}  {_speedup_text(row.speedup('onnxruntime')):14}"
    if peer := row.fastest:
        low, high = row.speedup_range(peer)
        line += f"{_speedup_text(row.speedup(peer)):14}{peer}; {low:.2f} to {high:.2f} by round"
    if row.disturbed:
        line += "; unreliable, the machine was busy"
    return line


def summary(groups):
    """Return a line for each model, with its speedups over ONNX Runtime and over the fastest peer."""
    lines = []
    for group in groups:
        lines.append(f"{group.title}: the peer's latency over ours, so below 1 is a loss")
        lines.append(f"  {'':17}{'opcarve':>9}  {'onnxruntime':14}{'fastest peer':14}")
        lines += map(_summary_line, group.rows)
        lines += [f"  {_means_text(group)}".rstrip(), ""]
    return "\n".join(lines)


def _has_content(cells):
    return any(cell != EMPTY for cell in cells)


def _table(group, columns):
    """Return a table with a row for each model, or nothing if it has no column with a figure in it."""
    filled = {heading: cells for heading, cells in columns.items() if _has_content(cells)}
    if not filled:
        return ""
    rows = zip([row.name for row in group.rows], *filled.values(), strict=True)
    return "\n".join([table_header(["Model", *filled]), *map(table_row, rows)])


def _latency_cell(row, runtime):
    latency = row.latency(runtime)
    if not latency:
        return "fails" if runtime in row.runtimes else EMPTY
    text = duration(latency) + ("†" if row.figure(runtime, "mismatch") else "")
    is_fastest = latency == min(filter(None, map(row.latency, row.runtimes)))
    return f"**{text}**" if is_fastest else text


def _range_cell(row):
    return range_text(row.speedup_range(row.fastest)) if row.speedup(row.fastest) else EMPTY


def _roofline_cell(row):
    share = row.figure(OURS, "roofline_share")
    return EMPTY if share is None else f"{share:.0%}"


def _latency_table(group):
    rows = group.rows
    columns = {runtime: [_latency_cell(row, runtime) for row in rows] for runtime in (OURS, *PEERS)}
    columns["vs onnxruntime"] = [_speedup_text(row.speedup("onnxruntime")) for row in rows]
    columns["vs fastest"] = [_speedup_text(row.speedup(row.fastest)) for row in rows]
    columns["By round"] = [_range_cell(row) for row in rows]
    columns["Roofline"] = [_roofline_cell(row) for row in rows]
    return _table(group, columns)


def _cost_cell(row, runtime, cost):
    # A kept artifact was prepared in another run, so its time cannot be compared.
    is_from_another_run = cost.field == "preparation_s" and row.figure(runtime, "preparation_reused")
    value = row.figure(runtime, cost.field)
    return EMPTY if value is None or is_from_another_run else cost.format(value)


def _cost_blocks(group):
    """Return the table of costs, followed by a sentence with the peer's code size if no model changes that."""
    columns, sentences = {}, []
    for cost in COSTS:
        ours = [_cost_cell(row, OURS, cost) for row in group.rows]
        theirs = [_cost_cell(row, cost.peer, cost) for row in group.rows]
        distinct = set(theirs) - {EMPTY}
        is_stated_once = cost.field == "code_bytes" and len(distinct) == 1
        if is_stated_once:
            sentences.append(f"The code of {cost.peer} is {min(distinct)}.")
        if distinct and not is_stated_once:
            pairs = zip(ours, theirs, strict=True)
            columns[f"{cost.title}: opcarve / {cost.peer}"] = [" / ".join(pair) for pair in pairs]
        else:
            columns[f"{cost.title}: opcarve"] = ours
    return [_table(group, columns), *sentences]


def _notes(group):
    notes = []
    for row in group.rows:
        for name, runtime in row.runtimes.items():
            if runtime["reason"]:
                notes.append(f"- {name} fails on {row.name}")
            elif runtime["mismatch"]:
                error = runtime["max_error"] or math.inf  # JSON has null for an infinite error.
                notes.append(f"- † {name} differs from eager on {row.name}, by up to {error:.1e}")
    notes += [f"- {row.name} was measured on a busy machine" for row in group.rows if row.disturbed]
    return "\n".join(notes)


def _range_explanation(group):
    """Return what the range by round says of the median ratio, which depends on the number of rounds."""
    round_counts = {len(row.figure(OURS, "round_ms")) for row in group.rows if row.speedup(row.fastest)}
    if not round_counts:
        return ""
    rounds = min(round_counts)
    if rounds == 1:
        return "A range over a single round says nothing of the noise."
    # The range misses the median only if every round falls on the same side of it.
    percent = min(round(100 * (1 - 2 * 0.5**rounds)), 99)
    count = f"{rounds} rounds" if len(round_counts) == 1 else f"{rounds} or more rounds"
    return (
        f"The range of {count} holds the median ratio with {percent}% confidence: "
        "where it crosses 1, the rounds disagree on which is faster."
    )


def markdown(groups):
    """Return a section for each group, with a table of latencies, a table of other costs, and notes on both."""
    blocks = ["A ratio is the peer's latency over opcarve's, so below 1 is a loss. The fastest runtime is in bold."]
    for group in groups:
        blocks += [f"### {group.title}", f"{group.processor}. {_means_text(group)}".rstrip()]
        blocks += [_range_explanation(group), _latency_table(group), *_cost_blocks(group), _notes(group)]
    return "\n\n".join(filter(None, blocks)) + "\n"
