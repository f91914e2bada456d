"""Operators by targets: what each cell says, and what it opens to."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from opcarve.common.records.census import Census, Operator
from opcarve.common.records.check import WHOLE_MODEL, TargetResult
from opcarve.common.records.ops import ModelOperators, OperatorUse, SupportRow, SupportTable
from opcarve.common.records.report import Report
from opcarve.common.records.verdicts import Gap, Site, Status, Verdict
from opcarve.operators.vendors.onnx.opsets import opset_text

Tone = Literal["ok", "note", "gap", "unknown", "none"]
_TONES: dict[Status, Tone] = {"supported": "ok", "decomposed": "ok", "unsupported": "gap", "unknown": "unknown"}
Quotes = Mapping[tuple[str | None, int | None], str]

_EVIDENCE = {
    "declared": "a registry lists it; no tool was run",
    "converted": "the real tool accepted it",
    "executed": "it ran and matched eager PyTorch",
}
_STAGES = {"convert": "refused", "load": "no load", "run": "no run", "wrong": "wrong"}
_FAILURES = {
    "convert": "It does not convert",
    "load": "It converts, and does not load",
    "run": "It loads, and does not run",
    "wrong": "It runs, and differs from eager PyTorch",
}
_MEANINGS = {
    **_EVIDENCE,
    **{_STAGES[stage]: text[0].lower() + text[1:] for stage, text in _FAILURES.items()},
    "supported": "the target lists it",
    "decomposed": "it becomes operators that the target lists",
    "partial": "the target takes only some calls of it; the cell says which",
    "unsupported": "the target lists neither it nor all of its parts",
    "unknown": "nothing shows whether the target takes it",
    "fine": "the target has no fault with the model as a whole",
    "kernel": "one is registered for this key",
    "composite": "none is registered for this key, and a composite kernel serves it through other operators",
    "fallback": "none is registered for this key, and the key's fallback takes the call",
    "none": "no such kernel is registered",
    "missing": "a call with this key would find no kernel at all",
}
_FAMILIES = ("Composite", "Autograd")
"""Each stands for all the dispatch keys that begin so."""
_CENSUS_COLUMNS = ("CPU", "Meta", *_FAMILIES)
_WITHOUT_KERNEL = ("composite", "fallback", "missing")
_COMPOSITE_KEYS = {"CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}


@dataclass(frozen=True)
class Line:
    """A line of the model, with every module that passes through it."""

    place: str
    text: str | None
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    facts: Mapping[str, str]
    lines: tuple[Line, ...] = ()


@dataclass(frozen=True)
class Cell:
    tone: Tone
    label: str
    findings: tuple[Finding, ...] = ()
    status: str | None = None
    """The verdict's status where the label is another word. A search finds the cell by either."""


@dataclass(frozen=True)
class Filter:
    """A button that keeps the rows whose cell in one column has one of the `labels`."""

    text: str
    tone: Tone
    labels: tuple[str, ...]
    count: int


@dataclass(frozen=True)
class Row:
    op: str
    count: int | None
    about: Finding
    cells: tuple[Cell, ...]

    @property
    def has_gap(self) -> bool:
        return any(cell.tone in ("gap", "unknown") for cell in self.cells)


@dataclass(frozen=True)
class Matrix:
    columns: tuple[str, ...]
    rows: list[Row]
    counted: str | None = None
    """The heading over the rows' counts."""
    subject: str | None = None
    """The column that the page was asked about, whose gaps "Only gaps" shows at first."""

    @property
    def has_choices(self) -> bool:
        return any(len(self.filters(column)) > 1 for column in range(len(self.columns)))

    def has_gaps(self, column: int) -> bool:
        return any(row.cells[column].tone in ("gap", "unknown") for row in self.rows)

    def filters(self, column: int) -> list[Filter]:
        """One for each label in the column. A dispatch key has one more, for all that lack a kernel of its own."""
        cells = [row.cells[column] for row in self.rows]
        counts = Counter(cell.label for cell in cells)
        # A label has its usual tone, though some of its cells have a note.
        tones = {cell.label: cell.tone for cell in sorted(cells, key=lambda cell: cell.tone != "note")}
        labels = [label for label in dict.fromkeys((*_MEANINGS, *counts)) if label in counts]
        filters = [Filter(label, tones[label], (label,), counts[label]) for label in labels]
        if lacking := sum(counts[label] for label in _WITHOUT_KERNEL):
            filters.insert(1, Filter(f"no {self.columns[column]} kernel", "none", _WITHOUT_KERNEL, lacking))
        return filters

    @property
    def legend(self) -> dict[str, str]:
        """What each label that occurs means."""
        used = {cell.label for row in self.rows for cell in row.cells}
        return {label: meaning for label, meaning in _MEANINGS.items() if label in used}


def _facts(**facts: str | None) -> dict[str, str]:
    return {name.replace("_", " "): text for name, text in facts.items() if text}


def _lines(sites: Iterable[Site], quotes: Quotes) -> tuple[Line, ...]:
    groups: dict[tuple[str | None, int | None], list[Site]] = {}
    for site in sites:
        groups.setdefault((site.file, site.line), []).append(site)
    return tuple(
        Line(str(group[0]), quotes.get(place), tuple(dict.fromkeys(site.module for site in group if site.module)))
        for place, group in groups.items()
    )


def _about(use: OperatorUse, quotes: Quotes) -> Finding:
    return Finding(_facts(Types=", ".join(use.dtypes)), _lines(use.sites, quotes))


def _gap_finding(gap: Gap, known: bool, quotes: Quotes) -> Finding:
    verdict = _FAILURES[gap.stage] if known else "There is no verdict"
    if known and gap.evidence == "declared":
        verdict += ", by the registries"
    fix = gap.fix or "none is known"
    return Finding(
        _facts(Verdict=verdict, Reason=gap.reason, Written_as=gap.written, Fix=fix), _lines(gap.sites, quotes)
    )


def _checked_cell(op: str, target: TargetResult, quotes: Quotes) -> Cell:
    if target.skipped:
        return Cell("none", "skipped", (Finding({"Skipped": target.skipped}),))
    if gaps := [gap for gap in target.gaps if gap.op == op]:
        known = target.ok is False
        findings = tuple(_gap_finding(gap, known, quotes) for gap in gaps)
        return Cell("gap", _STAGES[gaps[0].stage], findings) if known else Cell("unknown", "unknown", findings)
    if remarks := [each for each in target.remarks if each.op == op]:
        return Cell(
            "note", "note", tuple(Finding({"Note": each.reason}, _lines(each.sites, quotes)) for each in remarks)
        )
    if op == WHOLE_MODEL:
        return Cell("none", "fine")
    if target.evidence is None:
        return Cell("unknown", "unknown", (Finding({"Verdict": "Nothing shows whether the target takes it"}),))
    return Cell("ok", target.evidence, (Finding({"Verdict": f"Taken: {_EVIDENCE[target.evidence]}"}),))


def of_report(report: Report) -> Matrix:
    """Rows with a gap come first."""
    quotes: Quotes = {(each.file, each.line): each.text for each in report.source}
    targets, uses = report.check.targets, {use.op: use for use in report.operators}
    named = [gap.op for target in targets.values() for gap in (*target.gaps, *target.remarks)]
    rows = [
        Row(
            op,
            uses[op].count if op in uses else None,
            _about(uses[op], quotes) if op in uses else Finding({"Scope": "Found in the model as a whole"}),
            tuple(_checked_cell(op, target, quotes) for target in targets.values()),
        )
        for op in dict.fromkeys([*uses, *named])
    ]
    return Matrix(tuple(targets), sorted(rows, key=lambda row: not row.has_gap), "calls")


def _declared_cell(verdict: Verdict) -> Cell:
    facts = _facts(Reason=verdict.reason, Becomes=", ".join(verdict.into))
    findings = (Finding(facts),) if facts else ()
    if verdict.ok and verdict.partial:
        return Cell("note", "partial", findings, verdict.status)
    has_note = verdict.status == "supported" and verdict.reason
    return Cell("note" if has_note else _TONES[verdict.status], verdict.status, findings)


def _schema_finding(row: SupportRow) -> Finding:
    opsets = {f"{exporter} opsets": opset_text(opsets) for exporter, opsets in row.opsets.items() if opsets}
    arguments = None if row.schema else ", ".join((*row.required, *row.optional)) or "none"
    return Finding(_facts(Schema=row.schema, Arguments=arguments) | opsets)


def _public_first(rows: Iterable[Row]) -> list[Row]:
    """By name alone, a page would open on hundreds of internal operators, and on TorchScript's for Python values."""

    def rank(row: Row) -> tuple[bool, bool]:
        is_internal = "::_" in row.op or row.op.startswith("_") or "Tensor" not in row.about.facts.get("Schema", "")
        return not row.op.startswith("aten::"), is_internal

    return sorted(rows, key=rank)


def of_ops(result: ModelOperators | SupportTable) -> Matrix:
    def cells(support: Mapping[str, Verdict]) -> tuple[Cell, ...]:
        return tuple(_declared_cell(support[target]) for target in result.targets)

    if isinstance(result, SupportTable):
        return Matrix(
            result.targets,
            _public_first([Row(row.op, None, _schema_finding(row), cells(row.support)) for row in result.operators]),
        )
    rows = [Row(use.op, use.count, _about(use, {}), cells(use.support)) for use in result.operators]
    return Matrix(result.targets, rows, "calls")


def _key_cell(op: str, operator: Operator, key: str, census: Census, missing: Collection[str]) -> Cell:
    """What a call with this key finds. `missing` is the dispatcher's own answer, for the key that was asked about."""
    keys = operator.keys
    if key in _FAMILIES:
        return Cell("ok", "kernel") if any(other.startswith(key) for other in keys) else Cell("none", "none")
    is_subject = census.coverage is not None and census.coverage.key == key
    if is_subject and op in missing:
        return Cell("gap", "missing")
    if key in keys or (key.startswith("Autograd") and "Autograd" in keys):
        return Cell("ok", "kernel")
    if keys & _COMPOSITE_KEYS:
        return Cell("none", "composite")
    # Meta's fallback only raises.
    has_fallback = is_subject or (key != "Meta" and key in census.backend_fallbacks)
    return Cell("none", "fallback") if has_fallback and operator.schema else Cell("gap", "missing")


def of_census(census: Census) -> Matrix:
    subject = census.coverage.key if census.coverage else None
    columns = tuple(dict.fromkeys(filter(None, (subject, *_CENSUS_COLUMNS))))
    missing = set(census.coverage.missing if census.coverage else ())
    rows = []
    for op, operator in census.snapshot.operators.items():
        keys = operator.keys
        facts = _facts(Schema=operator.schema or "none", Defined_at=operator.source, Keys=", ".join(sorted(keys)))
        cells = tuple(_key_cell(op, operator, key, census, missing) for key in columns)
        rows.append(Row(op, len(keys), Finding(facts), cells))
    return Matrix(columns, _public_first(rows), "kernels", subject)
