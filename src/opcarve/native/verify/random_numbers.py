"""Give eager PyTorch the random numbers that a build draws."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from opcarve.common.torch_private.graphs import OpOverload, pytree, schema
from opcarve.common.torch_private.interception import intercepting
from opcarve.errors import InputError
from opcarve.native.lowering.distributions import BITS_SOURCE, distribution_of

_UNTOUCHED = 0x5EED_0F_7012C4
"""The seed of torch's own generator during a run. Any other was set by the model."""


def _mix(key: Any, counter: Any) -> Any:
    """As `oc_mix` in csrc/scalar.h."""
    x = np.array(key, np.uint64, ndmin=1) + (np.array(counter, np.uint64, ndmin=1) + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def _with_our_numbers(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The real operator runs too: it checks the arguments, and gives the result its type and its layout."""
    distribution = distribution_of(op)
    if distribution is None:
        return op(*args, **kwargs)
    if torch.initial_seed() != _UNTOUCHED:
        raise InputError(
            "the model seeds torch's generator as it runs, which torch.export drops; "
            "keep the numbers in a buffer, or leave the seed to the build's caller"
        )
    result = op(*args, **kwargs)
    outs = [each.name for each in schema(op).arguments if each.is_out]
    ours = distribution(*args, **{name: value for name, value in kwargs.items() if name not in outs})
    if ours is not NotImplemented:
        for theirs, own in zip(pytree.tree_leaves(result), pytree.tree_leaves(ours), strict=True):
            theirs.copy_(own)
    return result


class BuildRandomNumbers:
    """Follows one context of a build from the time that it is seeded."""

    def __init__(self, seed: int = 0) -> None:
        self._seed, self._draws = seed, 0

    @contextmanager
    def run(self) -> Iterator[None]:
        """Around one call of the model. As in the build, a call that fails has drawn nothing."""
        draws = self._draws

        def bits(size: Sequence[int]) -> torch.Tensor:
            nonlocal draws
            key, draws = _mix(_mix(self._seed, 0), draws), draws + 1
            mixed = _mix(key, np.arange(math.prod(size))) & np.uint64(2**63 - 1)
            return torch.from_numpy(mixed.astype(np.int64)).reshape(tuple(size))

        token = BITS_SOURCE.set(bits)
        try:
            with torch.random.fork_rng(devices=[]), intercepting(_with_our_numbers):
                torch.default_generator.manual_seed(_UNTOUCHED)
                yield
        finally:
            BITS_SOURCE.reset(token)
        self._draws = draws
