"""This module makes up for what the oldest supported torch, 2.12, lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from packaging.version import Version
from torch._higher_order_ops import effects

IS_2_12 = Version(torch.__version__).release < (2, 13)


@contextmanager
def keeping_linalg_checks() -> Iterator[None]:
    """Keep the check that a matrix is not singular, which returns nothing, so 2.12 drops it when it decomposes."""
    if not IS_2_12:
        yield
        return
    registration = effects._register_effectful_op("aten::_linalg_check_errors", effects._EffectType.ORDERED)
    try:
        yield
    finally:
        registration.destroy()
