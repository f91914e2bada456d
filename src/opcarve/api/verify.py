"""`verify`: check a build where it is deployed. Nothing here imports torch."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from opcarve.common.paths import user_path
from opcarve.common.records import manifest
from opcarve.common.records.verify import VerifyResult
from opcarve.errors import InputError
from opcarve.runtime import answers, checksums, load
from opcarve.runtime.folder import damaged, read_manifest, this_machine

HOLES_REMEDY = "build it again with a range that has no holes, or accept them with --allow-holes"
_NO_CHECKSUMS = "contents and answers: this build is from before checksums and stored answers; build it again for those"


def _listed_files(folder: Path, document: dict[str, Any]) -> list[str]:
    names = document.get("files")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise damaged(folder, f"{manifest.FILE} does not list its files")
    return names


def _check_files(folder: Path) -> tuple[int, list[str]]:
    """How many files have a checksum, and the problems. Not even the manifest is read before it has matched its own."""
    if not os.path.isfile(folder / checksums.FILE):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        names = _listed_files(folder, read_manifest(folder))
        return 0, list(checksums.file_problems(folder, dict.fromkeys(names)))
    sums = checksums.read_checksums(folder)
    if sums is None or manifest.FILE not in sums:
        return 0, [f"{checksums.FILE} is damaged"]
    if problems := list(checksums.file_problems(folder, sums)):
        return len(sums), problems
    unlisted = [name for name in _listed_files(folder, read_manifest(folder)) if name not in {*sums, checksums.FILE}]
    return len(sums), [f"{checksums.FILE} has lost the line of {name}" for name in unlisted]


def _check_answers(folder: Path, result: VerifyResult) -> VerifyResult:
    calls = answers.read_answers(folder) if result.files else []
    if result.files and not calls:
        result = replace(result, unchecked=("answers: the build stores no calls",))
    try:
        with load(folder) as network:
            problems = tuple(answers.answer_problems(network, calls))
    except InputError as error:  # Its message has the remedy.
        return replace(result, ok=False, problems=(str(error),))
    result = replace(result, samples=len(calls), cpu=network.cpu)
    if problems:
        remedy = "the files are whole, so suspect this machine's CPU, emulator or C library; build again on it"
        return replace(result, ok=False, problems=problems, remedy=remedy)
    return result


def verify(folder: str | os.PathLike[str], *, allow_holes: bool = False) -> VerifyResult:
    """Compare a build's files with their checksums and, only if all match, repeat its stored calls on this machine.

    A build with holes in its range fails, unless it was built with `allow_holes` or that is given here.
    """
    path = user_path(folder)
    count, problems = _check_files(path)
    result = VerifyResult(ok=True, folder=os.fspath(folder), files=count)
    if problems:
        unchecked = ("answers: a damaged build is not loaded",)
        return replace(result, ok=False, problems=tuple(problems), remedy="copy or build it again", unchecked=unchecked)
    if count == 0:
        result = replace(result, ok=None, unchecked=(_NO_CHECKSUMS,))
    document = read_manifest(path)
    if not allow_holes and (holes := manifest.unaccepted_holes(document)):
        return replace(result, ok=False, problems=(holes,), remedy=HOLES_REMEDY)
    if (target := document.get("target", this_machine())) != this_machine():
        elsewhere = f"running: the build is for {target}, and this machine is {this_machine()}"
        return replace(result, unchecked=(*result.unchecked, elsewhere))
    return _check_answers(path, result)
