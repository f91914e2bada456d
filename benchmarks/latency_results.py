"""The JSON file of `latency.py`, and its tables. A ratio only ever joins two figures of one measurement."""

import json
import statistics
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from models import CASES, TIMED, UNTUNED

from opcarve.benchmarking.peer import PEERS
from opcarve.common.files import write_text
from opcarve.common.records.bench import MAX_CONTENTION, OURS
from opcarve.errors import InputError, first_line
from opcarve.render.formatting import byte_size, counted, duration

FORMAT = 1
KIND = "opcarve-latency"
FOLDER = Path(__file__).parent
KEY = """\
A ratio is the peer's latency over opcarve's, so below 1 is a loss. The fastest runtime is in bold. The range of six
rounds is a 97% confidence interval for the median ratio: where it crosses 1, the rounds disagree on which is faster.
"""


@dataclass(frozen=True)
class Row:
    name: str
    runtimes: dict

    def latency(self, runtime):
        return self.runtimes.get(runtime, {}).get("latency_ms")

    @property
    def fastest(self):
        return min((peer for peer in PEERS if self.latency(peer)), key=self.latency, default=None)

    @property
    def disturbed(self):
        return any((each["contention"] or 0) > MAX_CONTENTION for each in self.runtimes.values())

    def speedup(self, peer):
        """The peer's latency over ours: below 1 is a loss."""
        return self.latency(peer) / self.latency(OURS) if self.latency(peer) and self.latency(OURS) else None

    def speedup_range(self, peer):
        """The lowest and highest of that ratio within one round."""
        pairs = zip(self.runtimes[peer]["round_ms"], self.runtimes[OURS]["round_ms"], strict=True)
        ratios = [theirs / ours for theirs, ours in pairs]
        return min(ratios), max(ratios)


@dataclass(frozen=True)
class Group:
    """The models that were measured at one precision and thread count on one processor."""

    precision: str
    threads: int
    processor: str
    rows: list[Row]

    @property
    def title(self):
        return f"{self.precision}, {counted(self.threads, 'thread')}"

    def mean(self, peer=None, models=TIMED):
        """The geometric mean against a peer, or against each model's fastest, and the number of models in it."""
        ratios = [ratio for row in self.rows if row.name in models and (ratio := row.speedup(peer or row.fastest))]
        return (statistics.geometric_mean(ratios) if ratios else None), len(ratios)

    @property
    def undecided(self):
        """How many models of the mean against the fastest peer led in one round and lost in another."""
        measured = [row for row in self.rows if row.name in TIMED and row.speedup(row.fastest)]
        ranges = [row.speedup_range(row.fastest) for row in measured]
        return sum(round(low, 2) < 1 < round(high, 2) for low, high in ranges)


def _setting(entry):
    return entry["precision"], entry["threads"], entry["processor"]


class Results:
    def __init__(self, path):
        self._path = path
        self._entries = self._read() if path and path.exists() else []

    def _read(self):
        try:
            document = json.loads(self._path.read_bytes())
            if (document["kind"], document["format"]) != (KIND, FORMAT):
                raise ValueError(f"it is {document['kind']} format {document['format']}")
            return list(document["results"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = first_line(error)
            raise InputError(f"{self._path} is not a result of this script ({cause}); name another file") from error

    def add(self, name, result):
        """Replace the model's earlier result at the same setting as a whole."""
        entry = {"name": name, "date": datetime.now(UTC).isoformat(timespec="seconds"), **result}
        entry["model"] = entry["model"].replace(f"{FOLDER}/", "benchmarks/")
        self._entries = [each for each in self._entries if (each["name"], _setting(each)) != (name, _setting(entry))]
        self._entries.append(entry)
        if self._path:
            document = {"kind": KIND, "format": FORMAT, "results": self._entries}
            write_text(self._path, json.dumps(document, indent=1) + "\n")

    def groups(self):
        places = {name: place for place, name in enumerate(CASES)}
        entries = sorted(self._entries, key=lambda each: places.get(each["name"], len(places)))
        return [
            Group(*setting, [Row(each["name"], each["runtimes"]) for each in entries if _setting(each) == setting])
            for setting in sorted(set(map(_setting, entries)))
        ]


def times(ratio):
    return "–" if ratio is None else f"{ratio:.2f}×"


def _verdict(ratio):
    return times(ratio) + (" slower" if ratio and round(ratio, 2) < 1 else "")


def _means(group):
    """A sentence on the geometric means, or none if there are too few models for one."""
    (runtime, runtime_count), (fastest, count) = group.mean("onnxruntime"), group.mean()
    if count < 2:
        return ""
    means = [f"{times(runtime)} against onnxruntime ({runtime_count} models)"] if runtime_count > 1 else []
    means.append(f"{times(fastest)} against the fastest peer ({count} models)")
    words = f"Geometric mean: {', '.join(means)}. For {group.undecided} of these, the range by round crosses 1."
    untuned, count = group.mean(models=UNTUNED)
    return words + (f" Over {count} models that were not tuned on, it is {times(untuned)}." if count > 1 else "")


def summary(groups):
    lines = []
    for group in groups:
        lines += [f"{group.title}: the peer's latency over ours, so below 1 is a loss"]
        lines += [f"  {'':17}{'opcarve':>9}  {'onnxruntime':14}{'fastest peer':14}"]
        for row in group.rows:
            if not row.latency(OURS):
                lines.append(f"  {row.name:17}not measured: {row.runtimes[OURS]['reason']}")
                continue
            line = f"  {row.name:17}{duration(row.latency(OURS)):>9}  {_verdict(row.speedup('onnxruntime')):14}"
            if peer := row.fastest:
                low, high = row.speedup_range(peer)
                line += f"{_verdict(row.speedup(peer)):14}{peer}; {low:.2f} to {high:.2f} by round"
            lines.append(line + ("; unreliable, the machine was busy" if row.disturbed else ""))
        lines += [f"  {_means(group)}".rstrip(), ""]
    return "\n".join(lines)


def _table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return [*(f"| {' | '.join(line)} |" for line in lines), ""]


def _latency_cell(row, runtime):
    if not (latency := row.latency(runtime)):
        return "fails" if runtime in row.runtimes else "–"
    text = duration(latency) + ("†" if row.runtimes[runtime]["mismatch"] else "")
    return f"**{text}**" if latency == min(filter(None, map(row.latency, row.runtimes))) else text


def _share_cell(share):
    return "–" if share is None else f"{share:.0%}"


def _latencies(group):
    runtimes = [name for name in (OURS, *PEERS) if any(name in row.runtimes for row in group.rows)]
    rows = []
    for row in group.rows:
        share, lead = row.runtimes[OURS]["roofline_share"], row.speedup(row.fastest)
        cells = [row.name, *(_latency_cell(row, name) for name in runtimes), _verdict(row.speedup("onnxruntime"))]
        by_round = "{:.2f}–{:.2f}".format(*row.speedup_range(row.fastest)) if lead else "–"
        rows.append([*cells, _verdict(lead), by_round, _share_cell(share)])
    return _table(["Model", *runtimes, "vs onnxruntime", "vs fastest", "By round", "Roofline"], rows)


def _costs(group):
    columns = [
        ("Cold start", "cold_start_ms", "onnxruntime", duration),
        ("Peak memory", "peak_rss_bytes", "onnxruntime", byte_size),
        ("Code", "code_bytes", "onnxruntime", byte_size),
        ("Error", "max_error", "onnxruntime", "{:.1e}".format),
        ("Build", "preparation_s", "aoti", "{:.1f} s".format),
    ]

    def cell(row, field, peer, show):
        runtimes = (row.runtimes.get(name, {}) for name in (OURS, peer))
        # A kept artifact was prepared in another run, so its time is not comparable.
        values = (None if field == "preparation_s" and e.get("preparation_reused") else e.get(field) for e in runtimes)
        return " / ".join("–" if value is None else show(value) for value in values)

    header = ["Model", *(f"{title}: opcarve / {peer}" for title, _, peer, _ in columns)]
    return _table(header, [[row.name, *(cell(row, *column[1:]) for column in columns)] for row in group.rows])


def markdown(groups):
    lines = [KEY]
    for group in groups:
        lines += [f"### {group.title}", "", f"{group.processor}. {_means(group)}".rstrip(), ""]
        lines += _latencies(group) + _costs(group)
        notes = [
            f"- {name} fails on {row.name}"
            if each["reason"]
            else f"- † {name} differs from eager on {row.name}, by up to {each['max_error'] or float('inf'):.1e}"
            for row in group.rows
            for name, each in row.runtimes.items()
            if each["reason"] or each["mismatch"]
        ]
        notes += [f"- {row.name} was measured on a busy machine" for row in group.rows if row.disturbed]
        lines += [*notes, ""] if notes else []
    return "\n".join(lines)
