"""How a record shows in a notebook."""

from xml.etree import ElementTree

from opcarve.common.records.check import CheckResult, TargetResult
from opcarve.common.records.ops import ModelOperators, OperatorUse
from opcarve.common.records.run import OutputSummary, RunResult
from opcarve.common.records.tabular import MAX_ROWS
from opcarve.common.records.verdicts import Gap, Site, Verdict


def tables(result):
    """Return the rows of every table by its caption. Parsing as XML fails on any markup that was not escaped."""
    return {
        details.findtext("summary/b"): [[cell.text or "" for cell in row] for row in details.iter("tr")]
        for details in ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    }


def test_a_check_shows_its_targets_and_their_gaps():
    gap = Gap("aten::erfinv", "convert", "x < 1", "converted", (Site("/a/net.py", 31, "</script><b>"),))
    targets = {"native": TargetResult(True, "declared"), "<onnx>": TargetResult(False, "converted", (gap,))}
    assert tables(CheckResult(False, "net", 1200, targets)) == {
        "CheckResult": [["ok", "no"], ["model", "net"], ["calls", "1,200"]],
        "targets": [["", "ok", "evidence"], ["native", "yes", "declared"], ["<onnx>", "no", "converted"]],
        "<onnx>: gaps": [
            ["op", "stage", "reason", "evidence", "sites"],
            ["aten::erfinv", "convert", "x < 1", "converted", "net.py:31 </script><b>"],
        ],
    }


def test_each_target_is_a_column_and_a_long_table_is_cut():
    support = {"onnx": Verdict("supported"), "native": Verdict("unsupported", reason="no kernel")}
    uses = tuple(OperatorUse(f"op{number}", 1, (), (), support) for number in range(1000))
    rows = tables(ModelOperators("net", False, 1000, tuple(support), uses))[
        f"operators (the first {MAX_ROWS} of 1,000)"
    ]
    assert rows[:2] == [["op", "count", "onnx", "native"], ["op0", "1", "supported", "unsupported: no kernel"]]
    assert len(rows) == 1 + MAX_ROWS


def test_a_run_shows_its_summary_and_not_its_arrays():
    result = RunResult(
        "net", "arguments", 1.5, (OutputSummary("y", "float32", (2,), (0.5, 1.0)),), "whole", {"y": "whole"}
    )
    assert tables(result)["outputs"][1] == ["y", "float32", "2", "0.5, 1"]
    assert "whole" not in result._repr_html_()
