"""Loads a delegate package, which holds a graph that calls delegates, and their compiled code."""

import os
import zipfile
from pathlib import Path

from torch.export import ExportedProgram

from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.sources.archive import open_archive
from opcarve.common.paths import user_path
from opcarve.common.torch_private.archives import load_pt2
from opcarve.errors import InputError, cause_of
from opcarve.operators.plan import Runner
from opcarve.runtime.library import expected_elf_size

_REMEDY = "package the model again with package_nativert_with_aoti_delegate"


def is_package(model: object) -> bool:
    """Return whether MODEL names a `.pt2` file with a graph that calls a delegate."""
    try:
        return isinstance(model, str | os.PathLike) and bool(open_archive(user_path(model)).delegating)
    except InputError:  # It is another form of MODEL, or capturing it reports the damage.
        return False


def _check_libraries(path: Path) -> None:
    """Refuse a truncated library, which the loader would map, only to die on the first missing page."""
    with zipfile.ZipFile(path) as package:
        libraries = [member for member in package.infolist() if member.filename.endswith(".so")]
        if not libraries:
            raise InputError(f"the compiled code of the delegate in {path} is missing; {_REMEDY}")
        for library in libraries:
            with package.open(library) as stream:
                length = expected_elf_size(stream)
            if length is None or length > library.file_size:
                raise InputError(f"the compiled code of the delegate in {path} is damaged; {_REMEDY}")


def load_package(path: str | os.PathLike[str]) -> tuple[ExportedProgram, dict[str, Runner]]:
    """Return the package's graph that calls delegates, and each delegate's runner by name."""
    path = user_path(path)
    archive = open_archive(path)
    graphs = archive.delegating
    if not graphs:
        raise InputError(f"{path} has no graph that calls a delegate; {_REMEDY}")
    if len(graphs) > 1:
        raise InputError(f"{path} has several graphs that call delegates: {', '.join(graphs)}; package each on its own")
    archive.check_members()
    _check_libraries(path)
    try:
        with quiet_torch(), path.open("rb") as stream:
            contents = load_pt2(stream)
    except Exception as error:
        remedy = "import the code that defines its custom operators and classes (--import), or package it again"
        cause = cause_of(error.__cause__ or error)
        raise InputError(f"the delegate in {path} cannot be loaded: {cause}; {remedy}") from error
    return contents.exported_programs[graphs[0]], dict(contents.aoti_runners)
