"""This module keeps the JSON file of `latency.py`. A ratio only ever joins two figures of one measurement."""

import json
import statistics
from dataclasses import dataclass
from datetime import UTC, datetime

from models import CASES, TIMED
from shared import FOLDER

from opcarve.benchmarking.peer import PEERS
from opcarve.common.files import write_text
from opcarve.common.records.bench import MAX_CONTENTION, OURS
from opcarve.errors import InputError, first_line
from opcarve.render.formatting import counted

FORMAT = 1
KIND = "opcarve-latency"


@dataclass(frozen=True)
class Row:
    """A row is one measurement of one model: each runtime's figures by name, as `bench --json` gives them."""

    name: str
    runtimes: dict

    def figure(self, runtime, field):
        """Return one of a runtime's figures, or None if it was not run or failed."""
        return self.runtimes.get(runtime, {}).get(field)

    def latency(self, runtime):
        return self.figure(runtime, "latency_ms")

    @property
    def fastest(self):
        """Return the name of the fastest peer, or None if none was measured."""
        return min((peer for peer in PEERS if self.latency(peer)), key=self.latency, default=None)

    @property
    def disturbed(self):
        """Return whether any runtime was measured while the machine was busy."""
        return any((runtime["contention"] or 0) > MAX_CONTENTION for runtime in self.runtimes.values())

    def speedup(self, peer):
        """Return the peer's latency over ours, so that below 1 is a loss, or None if either is missing."""
        return self.latency(peer) / self.latency(OURS) if self.latency(peer) and self.latency(OURS) else None

    def speedup_range(self, peer):
        """Return the lowest and the highest speedup within one round."""
        pairs = zip(self.runtimes[peer]["round_ms"], self.runtimes[OURS]["round_ms"], strict=True)
        ratios = [theirs / ours for theirs, ours in pairs]
        return min(ratios), max(ratios)


@dataclass(frozen=True)
class Group:
    """A group holds the models that were measured at one precision and thread count on one processor."""

    precision: str
    threads: int
    processor: str
    rows: list[Row]

    @property
    def title(self):
        return f"{self.precision}, {counted(self.threads, 'thread')}"

    def mean(self, peer=None, models=TIMED):
        """Return the geometric mean speedup over a peer, or over each model's fastest, and how many models it has."""
        speedups = [row.speedup(peer or row.fastest) for row in self.rows if row.name in models]
        measured = [speedup for speedup in speedups if speedup]
        if not measured:
            return None, 0
        return statistics.geometric_mean(measured), len(measured)

    @property
    def undecided(self):
        """Return how many models of the mean led the fastest peer in one round and lost to it in another."""
        measured = [row for row in self.rows if row.name in TIMED and row.speedup(row.fastest)]
        ranges = [row.speedup_range(row.fastest) for row in measured]
        return sum(round(low, 2) < 1 < round(high, 2) for low, high in ranges)


def _setting(entry):
    return entry["precision"], entry["threads"], entry["processor"]


def _identity(entry):
    return entry["name"], _setting(entry)


class Results:
    """This holds the measurements so far, and rewrites the file at `path`, if there is one, after each."""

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
        """Add a result. It replaces, as a whole, the model's earlier one at the same setting."""
        entry = {"name": name, "date": datetime.now(UTC).isoformat(timespec="seconds"), **result}
        entry["model"] = entry["model"].replace(f"{FOLDER}/", "benchmarks/")
        self._entries = [earlier for earlier in self._entries if _identity(earlier) != _identity(entry)]
        self._entries.append(entry)
        if self._path:
            document = {"kind": KIND, "format": FORMAT, "results": self._entries}
            write_text(self._path, json.dumps(document, indent=1) + "\n")

    def groups(self):
        """Return a group for each setting, with its models in the order of `CASES`."""
        positions = {name: position for position, name in enumerate(CASES)}
        rows = {}
        for entry in sorted(self._entries, key=lambda entry: positions.get(entry["name"], len(positions))):
            rows.setdefault(_setting(entry), []).append(Row(entry["name"], entry["runtimes"]))
        return [Group(*setting, rows[setting]) for setting in sorted(rows)]
