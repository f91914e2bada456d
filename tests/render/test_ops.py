"""These tests check that an operator's or a module's name stays text in Markdown and in CSV."""

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from opcarve.render.ops import csv_cell, markdown_cell


@given(st.text("ab_*`[]()<>|\\&;!~#:/.w", min_size=1))
def test_a_name_stays_text_in_a_markdown_table(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(f"| h |\n| --- |\n| {markdown_cell(name)} |")
    cell = [token for token in tokens if token.type == "inline"][-1]
    assert {child.type for child in cell.children} == {"text"}
    assert "".join(child.content for child in cell.children) == name


def test_a_name_is_never_a_formula():
    assert [csv_cell(text) for text in ("=1+1", " @x", "-2", "net.py:3")] == ["'=1+1", "' @x", "'-2", "net.py:3"]
