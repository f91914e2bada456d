"""These tests check that no name in a model can steer a terminal, or forge an annotation."""

from urllib.parse import unquote

from hypothesis import given
from hypothesis import strategies as st

from opcarve.common.records.check import CheckResult, TargetResult
from opcarve.common.records.verdicts import Gap, Site
from opcarve.render.check import print_check
from opcarve.render.github import annotations


def result_with(file, module):
    gap = Gap("aten::erfinv", "convert", "no function", "converted", (Site(file, 3, module),))
    return CheckResult(False, "net", 1, {"onnx": TargetResult(False, None, (gap,))})


@given(st.text("a:,%0A\n=", min_size=1), st.text("a:,%0A\r\n=", min_size=1))
def test_names_cannot_break_out_of_an_annotation(file, module):
    (line,) = annotations(result_with(file, module))
    _, head, message = line.split("::", 2)
    properties = dict(pair.split("=", 1) for pair in head.removeprefix("error ").split(","))
    assert line.splitlines() == [line]
    assert (unquote(properties["file"]), properties["line"]) == (file, "3")
    assert module in unquote(message)


def test_names_are_neither_markup_nor_escapes_in_a_terminal(capsys):
    print_check(result_with("net.py", "[red]x\x1b[2J"))
    assert r"net.py:3  [red]x\x1b[2J" in capsys.readouterr().out
