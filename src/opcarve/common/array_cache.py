"""The cache of what calibration has finished, so that a build which is run again need not repeat it."""

import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opcarve.common import folder_cache
from opcarve.common.cache import Cache

SECTION = "calibration"


class ArrayCache:
    """An ArrayCache keeps named arrays by key. The checksums of their zip file tell when an entry is damaged."""

    def __init__(self) -> None:
        self._cache = Cache(SECTION, folder_cache.max_bytes())

    def get(self, key: str) -> dict[str, NDArray[Any]] | None:
        """Return the stored arrays, or None if there are none or they are damaged."""
        path = self._cache.folder / key
        try:
            with path.open("rb") as file:
                arrays = dict(np.load(file))
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None
        with suppress(OSError):
            os.utime(path)
        return arrays

    def put(self, key: str, arrays: Mapping[str, Any]) -> None:
        """Store arrays, or do nothing if the cache cannot be written. The section grows until `trim`."""
        with suppress(OSError), self._cache.work_folder() as work:
            np.savez(work / "arrays.npz", **arrays)
            (work / "arrays.npz").replace(self._cache.folder / key)

    def trim(self) -> None:
        self._cache.trim()
