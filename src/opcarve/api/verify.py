"""`verify`, which checks a build where it is deployed. Nothing here imports torch."""

import os
from dataclasses import replace
from pathlib import Path

from opcarve.common.paths import user_path
from opcarve.common.records import manifest as manifest_file
from opcarve.common.records.verify import VerifyResult
from opcarve.errors import InputError
from opcarve.runtime import answers, checksums, load
from opcarve.runtime.folder import damaged, read_manifest, this_machine

HOLES_REMEDY = "build it again with a range that has no holes, or accept them with --allow-holes"
_NO_CHECKSUMS = "contents and answers: this build is from before checksums and stored answers; build it again for those"


def _listed_files(folder: Path) -> list[str]:
    """Return the names of the files that the build's manifest lists."""
    names = read_manifest(folder).get("files")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise damaged(folder, f"{manifest_file.FILE} does not list its files")
    return names


def _check_files(folder: Path) -> tuple[int, list[str]]:
    """Return how many files have a checksum, and the problems. The manifest is read only after its own matches."""
    if not os.path.isfile(folder / checksums.FILE):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        # The manifest lists the checksums' file too, unless the build is older than that, so a lost one is reported.
        return 0, list(checksums.file_problems(folder, dict.fromkeys(_listed_files(folder))))
    stored = checksums.read_checksums(folder)
    if stored is None or manifest_file.FILE not in stored:
        return 0, [f"{checksums.FILE} is damaged"]
    if problems := list(checksums.file_problems(folder, stored)):
        return len(stored), problems
    without_checksum = [name for name in _listed_files(folder) if name not in stored and name != checksums.FILE]
    return len(stored), [f"{checksums.FILE} has lost the line of {name}" for name in without_checksum]


def _check_answers(folder: Path, result: VerifyResult) -> VerifyResult:
    """Load the build, repeat its stored calls, and add the outcome to the result of checking its files."""
    calls = []
    if result.files:  # A build without checksums has no stored calls either.
        calls = answers.read_answers(folder)
        if not calls:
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
    file_count, problems = _check_files(path)
    result = VerifyResult(ok=True, folder=os.fspath(folder), files=file_count)
    if problems:
        unchecked = ("answers: a damaged build is not loaded",)
        return replace(result, ok=False, problems=tuple(problems), remedy="copy or build it again", unchecked=unchecked)
    if file_count == 0:
        result = replace(result, ok=None, unchecked=(_NO_CHECKSUMS,))
    manifest = read_manifest(path)
    if not allow_holes and (holes := manifest_file.unaccepted_holes(manifest)):
        return replace(result, ok=False, problems=(holes,), remedy=HOLES_REMEDY)
    if manifest["target"] != this_machine():
        not_run = f"running: the build is for {manifest['target']}, and this machine is {this_machine()}"
        return replace(result, unchecked=(*result.unchecked, not_run))
    return _check_answers(path, result)
