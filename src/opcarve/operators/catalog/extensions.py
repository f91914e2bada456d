"""`--import` and `--load-library`."""

from collections.abc import Sequence
from types import ModuleType

import torch

from opcarve.common.files import user_path
from opcarve.errors import InputError, cause_of

# A `torch.library.Library` withdraws its registrations when it is collected.
_loaded: list[ModuleType] = []


def load_extensions(imports: Sequence[str], libraries: Sequence[str]) -> None:
    """Libraries go first, since a module often adds Python kernels to a library's schemas."""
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
    _loaded.extend(map(import_user_module, imports))
