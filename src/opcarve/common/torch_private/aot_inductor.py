"""This module wraps AOTInductor's compiler and loader, which torch keeps under private names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def compile_and_package(program: torch.export.ExportedProgram, path: Path, configs: dict[str, Any]) -> None:
    """Compile a program with AOTInductor into the package at `path`."""
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(program, package_path=str(path), inductor_configs=configs)


def package_runner(path: Path, name: str) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """Return the C++ loader's own `run` for a model in a package.

    `aoti_load_package` wraps it, but imports the compiler, and parses two pytrees in every call.
    """
    single_threaded = False
    runners = 1
    device = -1  # This stands for the default device.
    return torch._C._aoti.AOTIModelPackageLoader(str(path), name, single_threaded, runners, device).run
