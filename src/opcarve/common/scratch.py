"""Moves large tensors out of memory, into a temporary file from which they are mapped whenever they are read."""

import os
import tempfile
import weakref
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from opcarve.common import cache
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.errors import InputError

MIN_SPILLED_BYTES = 1 << 16
USUAL_MEMORY_BYTES = 32 << 20
_ALIGNMENT = 64


def scratch_place() -> Path:
    """Return the folder for such files. It is the cache's if that can be written, since /tmp is often in memory."""
    with suppress(OSError):
        cache.root().mkdir(parents=True, exist_ok=True)
    return cache.root() if os.access(cache.root(), os.W_OK | os.X_OK) else Path(tempfile.gettempdir())


class Scratch:
    """A Scratch is one file without a name. It goes with the last of its tensors, or when the process is killed."""

    def __init__(self, memory_bytes: float = USUAL_MEMORY_BYTES) -> None:
        """Tensors stay in memory until they have taken `memory_bytes` together, so a small build writes no file."""
        self._memory_left = memory_bytes

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=scratch_place())  # noqa: SIM115 - It lives as long as this object.
        weakref.finalize(self, _close, file)
        return file

    def _map(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.from_numpy(np.memmap(self._file, mode="c", offset=offset, shape=count)).view(dtype)

    def _append(self, raw: torch.Tensor) -> int:
        try:
            end = self._file.seek(0, os.SEEK_END)
            self._file.write(bytes(-end % _ALIGNMENT))
            self._file.write(raw.numpy().data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot write a temporary file in {scratch_place()}: {error.strerror or error}; "
                "free some space there, or set OPCARVE_CACHE_DIR to a folder on another disk"
            ) from error
        return end + -end % _ALIGNMENT

    def spill(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return a tensor with the same values, in `dtype` if that is given. It is mapped unless it is small."""
        dtype = dtype or tensor.dtype
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or not tensor.is_cpu or tensor.is_nested or tensor.is_quantized or tensor.is_complex():
            return tensor
        if tensor.nbytes >= MIN_SPILLED_BYTES:
            self._memory_left -= tensor.nbytes
        if tensor.nbytes < MIN_SPILLED_BYTES or self._memory_left >= 0:
            return tensor.to(dtype)
        raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
        return MappedTensor.of(partial(self._map, self._append(raw), len(raw), tensor.dtype), tensor.shape, dtype)

    def spill_all(self, values: Any) -> Any:
        """Return a pytree with `spill` applied to its tensors."""
        return pytree.tree_map_only(torch.Tensor, self.spill, values)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()
