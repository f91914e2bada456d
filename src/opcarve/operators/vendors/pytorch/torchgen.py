"""Wraps PyTorch's own code generator and its parser of operator lists, as the torch wheel ships them."""

import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torchgen
from torchgen.selective_build.selector import SelectiveBuilder

from opcarve.common.records.select import GeneratedFile
from opcarve.errors import InputError, OpcarveError

_TIMEOUT_SECONDS = 900
_REGISTRATION = re.compile(r'\bm\.(?:impl|def)\(\s*"')


def parse(text: str) -> SelectiveBuilder:
    """Parse a list as the builds of both PyTorch and ExecuTorch do."""
    return SelectiveBuilder.from_yaml_str(text)


def run_generator(folder: Path, selection: Path | None) -> None:
    """Write ATen's sources into `folder`: for the selected operators, or for all."""
    command: list[str | Path] = [sys.executable, "-P", "-m", "torchgen.gen", "--per-operator-headers"]
    command += ["--generate", "sources", "-s", Path(torchgen.__file__).parent / "packaged" / "ATen", "-d", folder]
    command += ["--aoti-install-dir", folder / "aoti", "--headeronly-install-dir", folder / "headeronly"]
    if selection:
        command += ["--op-selection-yaml-path", selection]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise OpcarveError(
            f"torchgen did not finish in {_TIMEOUT_SECONDS} s; try again on a less busy machine"
        ) from None
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        raise OpcarveError(f"torchgen failed: {cause}; check that the installed torch is complete")


def _registration_counts(folder: Path) -> dict[str, int]:
    return {file.name: len(_REGISTRATION.findall(file.read_text("utf-8"))) for file in sorted(folder.glob("*.cpp"))}


def generate(text: str, folder: Path) -> tuple[GeneratedFile, ...]:
    """Generate for the list `text` into `folder`, and count each file's registrations against a full run's."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        selected, full = Path(scratch, "selected"), Path(scratch, "full")
        selection = Path(scratch, "selected_operators.yaml")
        selection.write_text(text, encoding="utf-8")
        for run in [pool.submit(run_generator, selected, selection), pool.submit(run_generator, full, None)]:
            run.result()
        try:
            shutil.copytree(selected, folder, dirs_exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write into {folder}: {error.strerror or error}; choose another place") from error
        kept, total = _registration_counts(selected), _registration_counts(full)
    return tuple(GeneratedFile(name, kept.get(name, 0), count) for name, count in total.items() if count)
