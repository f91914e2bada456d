"""Estimates the memory and the disk that a build needs, and refuses one that cannot have them.

Every figure is a lower bound, so that no build is refused which would have worked. The pages of mapped files do not
count as memory, since the system takes them back when it must.
"""

import logging
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from opcarve.capture.sources.model_size import ModelSize
from opcarve.common import array_cache, folder_cache
from opcarve.common.cache import Cache
from opcarve.common.memory_limit import memory_limit
from opcarve.common.scratch import USUAL_MEMORY_BYTES, scratch_place
from opcarve.errors import InputError
from opcarve.native.arithmetic import Arithmetic
from opcarve.native.toolchain.install import remove_abandoned_drafts

log = logging.getLogger(__name__)

_BASE_MEMORY_BYTES = 400e6
"""Python, torch, transformers and the graphs take this much for any model."""
_MEMORY_PER_ELEMENT_OF_LARGEST = 2
"""The largest weight is in memory at some time, with so many bytes for each element."""
_BYTES_PER_WEIGHT = {"float32": 2, "float16": 2, "bfloat16": 2, "int8": 1, "int4": 0.5}
"""float32 stores a weight in 16 bits if that is exact."""
_BYTES_PER_COMPUTED_WEIGHT = 2
_STORED_SHARE = 0.9
"""A build leaves out what its outputs do not need, such as a pooler or rows of a table of positions."""


@dataclass(frozen=True)
class _DiskNeed:
    purpose: str
    folder: Path
    byte_count: float
    remedy: str


def _disk_needs(size: ModelSize, arithmetic: Arithmetic, out: Path, has_samples: bool) -> list[_DiskNeed]:
    has_blocks = arithmetic.precision == "int4" or arithmetic.max_weights is not None
    bytes_per_weight = _STORED_SHARE * _BYTES_PER_WEIGHT["int4" if has_blocks else arithmetic.precision]
    temporary = size.computed_weights * _BYTES_PER_COMPUTED_WEIGHT
    calibration, cached = Cache(array_cache.SECTION), 0.0
    if arithmetic.precision == "int4":  # Rounded weights wait in a temporary file, and GPTQ's are cached too.
        temporary += max(0, int(size.linear_weights * bytes_per_weight) - USUAL_MEMORY_BYTES)
        if has_samples:
            held = sum(entry.size for entry in calibration.entries())
            cached = min(size.linear_weights * bytes_per_weight, folder_cache.max_bytes()) - held
    needs = [
        _DiskNeed("the download", size.download_folder, size.download_bytes, "HF_HOME"),
        _DiskNeed("the build", out, size.weights * bytes_per_weight, "-o"),
        _DiskNeed("temporary files", scratch_place(), temporary, "OPCARVE_CACHE_DIR"),
        _DiskNeed("calibration's cache", scratch_place(), cached, "OPCARVE_CACHE_DIR"),
    ]
    return [need for need in needs if need.byte_count > 0]


def _existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def _disk_shortages(needs: list[_DiskNeed]) -> tuple[list[str], list[str]]:
    """Describe each file system that has too little room, and return the options that move its files elsewhere."""
    devices = {need: _existing(need.folder).stat().st_dev for need in needs}
    totals: Counter[int] = Counter()
    for need, device in devices.items():
        totals[device] += int(need.byte_count)
    shortages, options = [], []
    for device, total in totals.items():
        sharing = [need for need in needs if devices[need] == device]
        folder = _existing(sharing[0].folder)
        usage = shutil.disk_usage(folder)
        if usage.total and usage.free < total:  # Some network file systems report no size at all.
            parts = ", ".join(f"{_gigabytes(need.byte_count)} for {need.purpose}" for need in sharing)
            shortages.append(f"the disk of {folder} has {_gigabytes(usage.free)} free and needs {parts}")
            options += [need.remedy for need in sharing]
    return shortages, list(dict.fromkeys(options))


def require_resources(size: ModelSize, *, arithmetic: Arithmetic, out: Path, has_samples: bool) -> None:
    """Raise InputError, with both figures, if this machine has too little memory or disk to build the model."""
    remove_abandoned_drafts(out.parent)
    memory = _BASE_MEMORY_BYTES + _MEMORY_PER_ELEMENT_OF_LARGEST * size.largest_weight
    needs = _disk_needs(size, arithmetic, out.parent, has_samples)
    disk = sum(need.byte_count for need in needs)
    estimate = f"{size.location} needs at least {_gigabytes(memory)} of memory and {_gigabytes(disk)} of disk to build"
    shortages, options = _disk_shortages(needs)
    remedies = [f"free some space, or choose another disk with {' or '.join(options)}"] if shortages else []
    if (limit := memory_limit()) < memory:
        shortages.append(f"this machine or its container has {_gigabytes(limit)} of memory")
        remedies.append("build where there is more memory")
    if shortages:
        raise InputError(f"{estimate}, but {', and '.join(shortages)}; {', and '.join(remedies)}")
    log.info("%s", estimate)
