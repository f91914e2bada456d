"""The manual's pages and their code blocks. docs/testing.md states the convention."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"(?:^<!-- ([^\n]*?) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    where: str
    marker: str
    language: str
    text: str

    @property
    def runs(self):
        return not self.marker.startswith(("not run", "file:"))

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language not in ("", "sh", "bash", "console"):
            return []
        if prompted := [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]:
            return prompted
        return [line for line in lines if (words(line) if self.language else line.startswith("opcarve "))]


def words(command):
    return shlex.split(command, comments=True)


def opcarve_arguments(command):
    """The arguments, if the line is one `opcarve` command that needs no shell."""
    program, *arguments = words(command)
    plain = not any(re.match(r"[|&<>;]|2>|.*\$", argument) for argument in arguments)
    return arguments if Path(program).name == "opcarve" and plain else None


def blocks(page):
    text = page.read_text()
    return [
        Block(f"{page.name}:{text.count(chr(10), 0, match.start(3))}", match[1] or "", match[2], match[3])
        for match in _BLOCK.finditer(text)
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text())
