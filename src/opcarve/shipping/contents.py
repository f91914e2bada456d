"""What goes into a package of either kind, and what comes out."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from opcarve.common.records import manifest as manifest_file
from opcarve.common.records import task as task_file
from opcarve.runtime import answers, checksums
from opcarve.runtime.upgrade import upgrade_task_settings

_SUFFIXES_FOR_C_PROGRAMS = (".c", ".h", ".a")

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("opcarve.shipping"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render(template: str, **values: Any) -> str:
    """Render `templates/TEMPLATE.jinja` with these values."""
    return _templates.get_template(f"{template}.jinja").render(**values)


@dataclass(frozen=True, kw_only=True)
class Packaged:
    """A package that has been written."""

    path: Path
    requires: tuple[str, ...]
    """Its dependencies, as its registry spells them."""
    notes: tuple[str, ...] = ()
    """What the user should know before publishing it."""


@dataclass(frozen=True, kw_only=True)
class Contents:
    """A verified build, with the name and the version of the package that will hold it."""

    folder: Path
    manifest: dict[str, Any]
    name: str
    version: str

    @property
    def prefix(self) -> str:
        """The build's own name, which its files and its C functions are named after."""
        return str(self.manifest["name"])

    @property
    def task(self) -> str | None:
        """The name of the build's task, or None if it runs on arrays alone."""
        return self.manifest.get("task")

    @property
    def summary(self) -> str:
        """The package's one-line description."""
        if self.task:
            return f"A model to {self.task} with, compiled and verified by opcarve"
        return "A model compiled and verified by opcarve"

    def task_settings(self) -> dict[str, Any]:
        """Return the settings in the task.json of a build that has a task."""
        path = self.folder / task_file.FILE
        return upgrade_task_settings(json.loads(path.read_bytes()), path)

    def runtime_files(self) -> list[str]:
        """Return the names of the files that a package copies from the build: those that running it needs.

        The manifest is not among them, since a package has its own or none.
        """
        left_out = {"CMakeLists.txt", f"{self.prefix}_run", "package.json"}
        left_out |= {answers.FILE, checksums.FILE, manifest_file.FILE}
        files = self.manifest["files"]
        return [name for name in files if name not in left_out and not name.endswith(_SUFFIXES_FOR_C_PROGRAMS)]
