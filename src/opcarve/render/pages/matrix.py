"""This module builds the table of operators by targets or dispatch keys: what each cell says, and what it opens to."""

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
"""A tone is the CSS class that colours a cell."""
_Location = tuple[str | None, int | None]
_SourceTexts = Mapping[_Location, str]
"""This maps a file and a line number to the text of that line."""

_TONES: dict[Status, Tone] = {"supported": "ok", "decomposed": "ok", "unsupported": "gap", "unknown": "unknown"}
_EVIDENCE = {
    "declared": "a registry lists it; no tool was run",
    "converted": "the real tool accepted it",
    "executed": "it ran and matched eager PyTorch",
}
_STAGE_LABELS = {"convert": "refused", "load": "no load", "run": "no run", "wrong": "wrong"}
_STAGE_FAILURES = {
    "convert": "does not convert",
    "load": "converts, and does not load",
    "run": "loads, and does not run",
    "wrong": "runs, and differs from eager PyTorch",
}
_MEANINGS = {
    **_EVIDENCE,
    **{_STAGE_LABELS[stage]: f"it {failure}" for stage, failure in _STAGE_FAILURES.items()},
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
"""These are the legend's texts by label, in the order that the legend and the filters have."""
_KEY_PREFIXES = ("Composite", "Autograd")
"""Each of these columns stands for all the dispatch keys that begin with its name."""
_CENSUS_COLUMNS = ("CPU", "Meta", *_KEY_PREFIXES)
_LABELS_WITHOUT_KERNEL = ("composite", "fallback", "missing")
_COMPOSITE_KEYS = {"CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}


@dataclass(frozen=True)
class Line:
    """A line of the model's source is shown once, with every module that passes through it."""

    location: str
    text: str | None
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    """A finding is what a row or a cell opens to: labelled facts, and the source lines that they concern."""

    facts: Mapping[str, str]
    lines: tuple[Line, ...] = ()


@dataclass(frozen=True)
class Cell:
    """A cell says in a word how one target or dispatch key serves one operator."""

    tone: Tone
    label: str
    findings: tuple[Finding, ...] = ()
    status: str | None = None
    """This is the verdict's status where the label is another word. A search finds the cell by either."""

    @property
    def is_gap(self) -> bool:
        """Return whether "Only gaps" keeps this cell's row, as it does where there is no verdict."""
        return self.tone in ("gap", "unknown")


@dataclass(frozen=True)
class Filter:
    """A filter is a button that keeps the rows whose cell in one column has one of the `labels`."""

    text: str
    tone: Tone
    labels: tuple[str, ...]
    count: int


@dataclass(frozen=True)
class Row:
    """A row holds an operator, its number of calls or kernels, and a cell for each column."""

    op: str
    count: int | None
    about: Finding
    cells: tuple[Cell, ...]

    @property
    def has_gap(self) -> bool:
        return any(cell.is_gap for cell in self.cells)


@dataclass(frozen=True)
class Matrix:
    """A matrix holds all that the template needs to draw the table, its filters and its legend."""

    columns: tuple[str, ...]
    rows: list[Row]
    count_heading: str | None = None
    """This says what the rows' counts are of. Without it they have no column."""
    chosen_column: str | None = None
    """This is the column that the user asked about, whose gaps "Only gaps" shows at first."""

    @property
    def has_choices(self) -> bool:
        """Return whether any filter would leave some row out."""
        return any(len(self.filters(column)) > 1 for column in range(len(self.columns)))

    def has_gaps(self, column: int) -> bool:
        return any(row.cells[column].is_gap for row in self.rows)

    def filters(self, column: int) -> list[Filter]:
        """Return a filter for each label in the column, and for a dispatch key one for all that lack its kernel."""
        cells = [row.cells[column] for row in self.rows]
        counts = Counter(cell.label for cell in cells)
        # A label keeps its usual tone, unless all of its cells have a note.
        tones = {cell.label: cell.tone for cell in cells if cell.tone != "note"}
        labels = [label for label in dict.fromkeys((*_MEANINGS, *counts)) if label in counts]
        filters = [Filter(label, tones.get(label, "note"), (label,), counts[label]) for label in labels]
        if without_kernel := sum(counts[label] for label in _LABELS_WITHOUT_KERNEL):
            text = f"no {self.columns[column]} kernel"
            filters.insert(1, Filter(text, "none", _LABELS_WITHOUT_KERNEL, without_kernel))
        return filters

    @property
    def legend(self) -> dict[str, str]:
        """Return the meaning of each label that occurs."""
        used = {cell.label for row in self.rows for cell in row.cells}
        return {label: meaning for label, meaning in _MEANINGS.items() if label in used}


def _without_empty(facts: Mapping[str, str | None]) -> dict[str, str]:
    return {label: text for label, text in facts.items() if text}


def _lines(sites: Iterable[Site], source: _SourceTexts) -> tuple[Line, ...]:
    sites_by_location: dict[_Location, list[Site]] = {}
    for site in sites:
        sites_by_location.setdefault((site.file, site.line), []).append(site)
    lines = []
    for location, group in sites_by_location.items():
        modules = dict.fromkeys(site.module for site in group if site.module)
        lines.append(Line(str(group[0]), source.get(location), tuple(modules)))
    return tuple(lines)


def _use_finding(use: OperatorUse, source: _SourceTexts) -> Finding:
    return Finding(_without_empty({"Types": ", ".join(use.dtypes)}), _lines(use.sites, source))


def _gap_finding(gap: Gap, has_verdict: bool, source: _SourceTexts) -> Finding:
    verdict = f"It {_STAGE_FAILURES[gap.stage]}" if has_verdict else "There is no verdict"
    if has_verdict and gap.evidence == "declared":
        verdict += ", by the registries"
    facts = {"Verdict": verdict, "Reason": gap.reason, "Written as": gap.written, "Fix": gap.fix or "none is known"}
    return Finding(_without_empty(facts), _lines(gap.sites, source))


def _checked_cell(op: str, target: TargetResult, source: _SourceTexts) -> Cell:
    """Return the cell for what `check` found of an operator on a target."""
    if target.skipped:
        return Cell("none", "skipped", (Finding({"Skipped": target.skipped}),))
    if gaps := [gap for gap in target.gaps if gap.op == op]:
        has_verdict = target.ok is False
        findings = tuple(_gap_finding(gap, has_verdict, source) for gap in gaps)
        if has_verdict:
            return Cell("gap", _STAGE_LABELS[gaps[0].stage], findings)
        return Cell("unknown", "unknown", findings)
    if remarks := [remark for remark in target.remarks if remark.op == op]:
        findings = tuple(Finding({"Note": remark.reason}, _lines(remark.sites, source)) for remark in remarks)
        return Cell("note", "note", findings)
    if op == WHOLE_MODEL:
        return Cell("none", "fine")
    if target.evidence is None:
        return Cell("unknown", "unknown", (Finding({"Verdict": "Nothing shows whether the target takes it"}),))
    return Cell("ok", target.evidence, (Finding({"Verdict": f"Taken: {_EVIDENCE[target.evidence]}"}),))


def of_report(report: Report) -> Matrix:
    """Return the matrix of a model's operators by the targets that were checked. Rows with a gap come first."""
    source: _SourceTexts = {(line.file, line.line): line.text for line in report.source}
    targets = report.check.targets
    uses = {use.op: use for use in report.operators}
    ops_of_findings = [gap.op for target in targets.values() for gap in (*target.gaps, *target.remarks)]
    rows = []
    for op in dict.fromkeys([*uses, *ops_of_findings]):
        cells = tuple(_checked_cell(op, target, source) for target in targets.values())
        if use := uses.get(op):
            rows.append(Row(op, use.count, _use_finding(use, source), cells))
        else:
            rows.append(Row(op, None, Finding({"Scope": "Found in the model as a whole"}), cells))
    return Matrix(tuple(targets), sorted(rows, key=lambda row: not row.has_gap), "calls")


def _declared_cell(verdict: Verdict) -> Cell:
    """Return the cell for what a target's registry says of an operator."""
    facts = _without_empty({"Reason": verdict.reason, "Becomes": ", ".join(verdict.into)})
    findings = (Finding(facts),) if facts else ()
    if verdict.ok and verdict.partial:
        return Cell("note", "partial", findings, verdict.status)
    has_note = verdict.status == "supported" and verdict.reason
    return Cell("note" if has_note else _TONES[verdict.status], verdict.status, findings)


def _schema_finding(row: SupportRow) -> Finding:
    if row.schema:
        signature = {"Schema": row.schema}
    else:
        signature = {"Arguments": ", ".join((*row.required, *row.optional)) or "none"}
    opsets = {f"{exporter} opsets": opset_text(opsets) for exporter, opsets in row.opsets.items() if opsets}
    return Finding(signature | opsets)


def _public_first(rows: Iterable[Row]) -> list[Row]:
    """Put ATen's public operators first.

    By name alone, a page would open on hundreds of internal operators, and on TorchScript's for Python values.
    """

    def rank(row: Row) -> tuple[bool, bool]:
        is_internal = "::_" in row.op or row.op.startswith("_") or "Tensor" not in row.about.facts.get("Schema", "")
        return not row.op.startswith("aten::"), is_internal

    return sorted(rows, key=rank)


def of_ops(result: ModelOperators | SupportTable) -> Matrix:
    """Return the matrix of a model's operators, or of all operators, by what each target declares."""

    def cells(support: Mapping[str, Verdict]) -> tuple[Cell, ...]:
        return tuple(_declared_cell(support[target]) for target in result.targets)

    if isinstance(result, SupportTable):
        rows = [Row(row.op, None, _schema_finding(row), cells(row.support)) for row in result.operators]
        return Matrix(result.targets, _public_first(rows))
    rows = [Row(use.op, use.count, _use_finding(use, {}), cells(use.support)) for use in result.operators]
    return Matrix(result.targets, rows, "calls")


def _key_cell(op: str, operator: Operator, key: str, census: Census, missing: Collection[str]) -> Cell:
    """Return the cell for what a call with this dispatch key finds.

    `missing` is the dispatcher's own answer for the key that the user asked about. For other keys it is inferred.
    """
    registered = operator.keys
    if key in _KEY_PREFIXES:
        return Cell("ok", "kernel") if any(name.startswith(key) for name in registered) else Cell("none", "none")
    is_chosen_key = census.coverage is not None and census.coverage.key == key
    if is_chosen_key and op in missing:
        return Cell("gap", "missing")
    if key in registered or (key.startswith("Autograd") and "Autograd" in registered):
        return Cell("ok", "kernel")
    if registered & _COMPOSITE_KEYS:
        return Cell("none", "composite")
    # Meta's fallback only raises.
    has_fallback = is_chosen_key or (key != "Meta" and key in census.backend_fallbacks)
    return Cell("none", "fallback") if has_fallback and operator.schema else Cell("gap", "missing")


def of_census(census: Census) -> Matrix:
    """Return the matrix of all operators by a few dispatch keys, of which the user's own comes first."""
    chosen_key = census.coverage.key if census.coverage else None
    columns = tuple(dict.fromkeys((chosen_key, *_CENSUS_COLUMNS))) if chosen_key else _CENSUS_COLUMNS
    missing = set(census.coverage.missing if census.coverage else ())
    rows = []
    for op, operator in census.snapshot.operators.items():
        keys = sorted(operator.keys)
        facts = {"Schema": operator.schema or "none", "Defined at": operator.source, "Keys": ", ".join(keys)}
        cells = tuple(_key_cell(op, operator, key, census, missing) for key in columns)
        rows.append(Row(op, len(keys), Finding(_without_empty(facts)), cells))
    return Matrix(columns, _public_first(rows), "kernels", chosen_key)
