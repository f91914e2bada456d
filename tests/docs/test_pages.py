"""The manual's commands and snippets run, and its links lead somewhere."""

import ast
import re
from functools import partial
from pathlib import Path

import pytest
import typer

from docs import json_page
from docs.pages import PAGES, ROOT, blocks, opcarve_arguments, prose, words
from docs.reader import follow
from opcarve.cli.app import app
from processes import Process
from torches import HAS_EXECUTORCH


def pages(chosen=PAGES):
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def _has_code(page):
    return any(block.runs and (block.commands or block.language == "python") for block in blocks(page))


@pages(list(filter(_has_code, PAGES)))
def test_commands_and_snippets_run(page, tmp_path):
    if not HAS_EXECUTORCH and any(block.runs and "executorch" in block.text for block in blocks(page)):
        pytest.skip("ExecuTorch has no build for this torch")
    done = Process(partial(follow, page), cwd=tmp_path).wait()
    assert done.returncode == 0, done.stderr[-4000:]


def test_what_is_not_run_is_still_well_formed():
    commands = typer.main.get_command(app).commands
    for block in (block for page in PAGES for block in blocks(page)):
        assert re.fullmatch(r"|not run: .+|exits \d|file: \S+", block.marker), block.where
        if block.language == "python":
            ast.parse(block.text, block.where)
        for command in block.commands:
            program, *rest = words(command)
            if (arguments := opcarve_arguments(command)) and not arguments[0].startswith("-"):
                commands[arguments[0]].make_context(block.where, arguments[1:])
            elif Path(program).name == "python" and rest[0].startswith(("benchmarks/", "examples/", "tests/")):
                assert (ROOT / rest[0]).is_file(), block.where


def test_the_make_targets_and_scripts_that_pages_name_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    missing = []
    for page in PAGES:
        text = page.read_text()
        missing += [
            (page.name, name) for name in re.findall(r"(?:^|`)make ([\w-]+)", text, re.M) if name not in targets
        ]
        files = re.findall(r"\b(?:benchmarks|examples|tests|src)/[\w/]+\.\w+", text)
        missing += [(page.name, name) for name in files if not (ROOT / name).exists()]
    assert missing == []


def _anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pages()
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!\w+:)([^)"\s]+)', re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in _anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_json_page_is_current_and_has_every_command():
    assert json_page.COMMANDS.keys() == {command.name for command in app.registered_commands}
    assert (ROOT / "docs/json.md").read_text() == json_page.page(), "run `make docs`"


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in PAGES[0].read_text()] == []


def test_each_message_on_the_page_of_failures_is_one_that_opcarve_has():
    files = [path for suffix in ("py", "h") for path in (ROOT / "src").rglob(f"*.{suffix}")]
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(path.read_text() for path in files))
    quoted = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/failures.md").read_text(), re.MULTILINE)
    assert len(quoted) > 15 and [message for message in quoted if message not in source] == []
