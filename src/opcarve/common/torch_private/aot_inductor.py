"""AOTInductor's compiler and loader, which torch keeps under private names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def compile_and_package(program: torch.export.ExportedProgram, path: Path, configs: dict[str, Any]) -> None:
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(program, package_path=str(path), inductor_configs=configs)


def package_runner(path: Path, name: str) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """The C++ loader itself. `aoti_load_package` wraps it, imports the compiler and parses two pytrees in each call."""
    single_threaded, runners, device = False, 1, -1
    return torch._C._aoti.AOTIModelPackageLoader(str(path), name, single_threaded, runners, device).run
