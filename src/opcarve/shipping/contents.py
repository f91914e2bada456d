"""What goes into a package of either kind."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from opcarve.common.records import manifest
from opcarve.runtime import answers, checksums

_FOR_C = (".c", ".h", ".a")

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("opcarve.shipping"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render(template: str, **values: Any) -> str:
    return _environment.get_template(f"{template}.jinja").render(**values)


@dataclass(frozen=True, kw_only=True)
class Packaged:
    """What was written."""

    path: Path
    requires: tuple[str, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Contents:
    folder: Path
    manifest: dict[str, Any]
    name: str
    """The package's."""
    version: str

    @property
    def prefix(self) -> str:
        """Of the build's files."""
        return str(self.manifest["name"])

    @property
    def task(self) -> str | None:
        return self.manifest.get("task")

    @property
    def summary(self) -> str:
        return f"A model {f'to {self.task} with, ' if self.task else ''}compiled and verified by opcarve"

    def runtime_files(self) -> list[str]:
        """The build's files, less its sources and what only `opcarve verify` reads."""
        others = "CMakeLists.txt", f"{self.prefix}_run", "package.json", answers.FILE, checksums.FILE, manifest.FILE
        return [name for name in self.manifest["files"] if not name.endswith(_FOR_C) and name not in others]
