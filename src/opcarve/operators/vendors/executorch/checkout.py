"""Builds runners from a checkout of ExecuTorch, with its own CMake files."""

import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import yaml

from opcarve.common.cache import Cache, digest
from opcarve.common.files import locked
from opcarve.errors import InputError, OpcarveError

log = logging.getLogger(__name__)

SUBMODULES = (
    "third-party/flatbuffers",
    "third-party/flatcc",
    "third-party/gflags",
    "third-party/json",
    "backends/xnnpack/third-party/FXdiv",
)
"""A runner with the portable kernels needs these submodules."""

_PROJECT = Path(__file__).parent / "runner"
_PROGRESS = re.compile(r"\[ *(\d+%|\d+/\d+)\]")


@dataclass(frozen=True)
class Runners:
    """These are the two executables: one with the listed kernels, and one with every portable kernel."""

    reduced: Path
    full: Path


def cmake_list(names: Iterable[str], stamp: str) -> str:
    """Return the file that `EXECUTORCH_SELECT_OPS_YAML` and `gen_selected_ops(OPS_SCHEMA_YAML ...)` take."""
    return f"# {stamp}\n" + yaml.safe_dump([{"op": name} for name in names], width=1 << 20)


def require_checkout(checkout: Path) -> None:
    """Refuse at once a checkout or a machine on which the build would fail after minutes of compiling."""
    installed = version("executorch").partition("+")[0]
    clone = f"git clone --branch v{installed} --depth 1 https://github.com/pytorch/executorch"
    if not (checkout / "tools" / "cmake" / "Codegen.cmake").is_file() or not (checkout / "version.txt").is_file():
        raise InputError(f"{checkout} is not a checkout of ExecuTorch; fetch one with `{clone}`")
    checked_out = (checkout / "version.txt").read_text("utf-8", "replace").strip()[:40]
    if checked_out != installed:
        raise InputError(
            f"{checkout} is ExecuTorch {checked_out}, and {installed} is installed; fetch that with `{clone}`"
        )
    if missing := [submodule for submodule in SUBMODULES if not (checkout / submodule / "CMakeLists.txt").is_file()]:
        remedy = f"git submodule update --init --depth 1 {' '.join(missing)}"
        raise InputError(f"{checkout} lacks submodules that the build needs; run `{remedy}` in it")
    if checkout.resolve().name != "executorch":
        raise InputError(f"ExecuTorch builds only in a folder named executorch; rename {checkout}")
    for program in ("cmake", "make", os.environ.get("CXX", "c++")):
        if not shutil.which(program):
            raise InputError(f"building ExecuTorch needs {program}, which is not on the PATH; install it")


def _cmake(arguments: list[str | Path], transcript: Path) -> None:
    """Run cmake, log its progress, and add its output to the transcript."""
    with (
        transcript.open("a", encoding="utf-8") as saved,
        subprocess.Popen(
            ["cmake", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process,
    ):
        assert process.stdout is not None
        first_error = None
        for line in process.stdout:
            saved.write(line)
            if first_error is None and re.search(r"\b[Ee]rror\b", line):
                first_error = line.strip()
            if progress := _PROGRESS.match(line):
                log.info("building ExecuTorch: %s", progress[1])
    if process.returncode:
        raise OpcarveError(f"ExecuTorch did not build: {first_error or 'cmake failed'}; {transcript} has the log")


@contextmanager
def built_runners(checkout: Path, selection: str) -> Iterator[Runners]:
    """Build both runners for `selection`, which is a `cmake_list`, and lock their folder for the length of the block.

    The folder stays in the cache, so a later call compiles only what is left.
    """
    checkout = checkout.resolve()
    folder = Cache("executorch").folder / digest(str(checkout), version("executorch"), str(_PROJECT))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}; set OPCARVE_CACHE_DIR") from error
    with locked(folder):
        selection_path = folder / "selected.yaml"
        selection_path.write_text(selection, encoding="utf-8")
        transcript = folder / "build.log"
        transcript.write_bytes(b"")
        log.info("configuring ExecuTorch")
        settings = {
            "CHECKOUT": checkout,
            "CMAKE_BUILD_TYPE": "Release",
            "EXECUTORCH_SELECT_OPS_YAML": selection_path,
            "PYTHON_EXECUTABLE": sys.executable,
        }
        _cmake(["-S", _PROJECT, "-B", folder, *(f"-D{name}={value}" for name, value in settings.items())], transcript)
        _cmake(["--build", folder, "--parallel", str(len(os.sched_getaffinity(0)))], transcript)
        yield Runners(reduced=folder / "reduced", full=folder / "full")
