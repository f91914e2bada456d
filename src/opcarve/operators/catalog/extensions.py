"""Loads the modules of `--import` and the shared libraries of `--load-library`."""

from collections.abc import Sequence
from types import ModuleType

import torch

from opcarve.common.paths import user_path
from opcarve.errors import InputError, cause_of

_imported: list[ModuleType] = []
"""The modules are kept alive, since a `torch.library.Library` withdraws its registrations when it is collected."""


def load_extensions(imports: Sequence[str], libraries: Sequence[str]) -> None:
    """Load the libraries and then import the modules, which often add Python kernels to a library's schemas."""
    from opcarve.capture.sources.factory import import_user_module

    for library in libraries:
        path = user_path(library)
        if not path.is_file():
            raise InputError(f"{library} is not a file; give --load-library the path of a shared library")
        try:
            torch.ops.load_library(str(path))
        except Exception as error:
            cause = cause_of(error.__cause__ or error)
            raise InputError(f"cannot load {library}: {cause}; build it against torch {torch.__version__}") from error
    _imported.extend(map(import_user_module, imports))
