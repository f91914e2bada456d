"""This module limits how many threads torch's kernels use, for the calling thread alone."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


@cache
def _setters() -> tuple[Any, Any]:
    """Return OpenMP's and MKL's functions that set the count for one thread, or None for one that torch lacks."""
    library = ctypes.CDLL(torch._C.__file__)  # A lookup also searches the libraries that this one needs.
    return getattr(library, "omp_set_num_threads", None), getattr(library, "MKL_Set_Num_Threads_Local", None)


@contextmanager
def limited_threads(count: int) -> Iterator[None]:
    """Use at most `count` threads in the block. `torch.set_num_threads` is process-wide, and starts a new pool."""
    before = torch.get_num_threads()
    set_openmp, set_mkl = _setters()
    if set_openmp is None or count >= before:
        yield
        return
    set_openmp(count)
    mkl_before = set_mkl and set_mkl(count)
    try:
        yield
    finally:
        set_openmp(before)
        if set_mkl:
            set_mkl(mkl_before)
