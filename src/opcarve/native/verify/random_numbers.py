"""Gives eager PyTorch the random numbers that a build draws."""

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

_SENTINEL_SEED = 0x5EED_0F_7012C4
"""The seed of torch's own generator during a run. Any other was set by the model."""


def _mix(key: Any, counter: Any) -> Any:
    """Return SplitMix64's output for a key and a counter, exactly as `oc_mix` in scalar.h does."""
    x = np.array(key, np.uint64, ndmin=1) + (np.array(counter, np.uint64, ndmin=1) + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def _with_builds_numbers(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Call an operator, and if it is a random one, overwrite its result with the build's numbers.

    The real operator runs too: it checks the arguments, and gives the result its type and its layout.
    """
    distribution = distribution_of(op)
    if distribution is None:
        return op(*args, **kwargs)
    if torch.initial_seed() != _SENTINEL_SEED:
        raise InputError(
            "the model seeds torch's generator as it runs, which torch.export drops; "
            "keep the numbers in a buffer, or leave the seed to the build's caller"
        )
    result = op(*args, **kwargs)
    outs = [argument.name for argument in schema(op).arguments if argument.is_out]
    drawn = distribution(*args, **{name: value for name, value in kwargs.items() if name not in outs})
    if drawn is not NotImplemented:
        for tensor, numbers in zip(pytree.tree_leaves(result), pytree.tree_leaves(drawn), strict=True):
            tensor.copy_(numbers)
    return result


class BuildRandomNumbers:
    """BuildRandomNumbers follows the generator of one context of a build, from the time that it is seeded."""

    def __init__(self, seed: int = 0) -> None:
        self._seed, self._draws = seed, 0

    @contextmanager
    def run(self) -> Iterator[None]:
        """Give the build's numbers to the one call of the model inside. As there, a call that fails draws nothing."""
        draws = self._draws

        def bits(size: Sequence[int]) -> torch.Tensor:
            nonlocal draws
            key = _mix(_mix(self._seed, 0), draws)
            draws += 1
            mixed = _mix(key, np.arange(math.prod(size))) & np.uint64(2**63 - 1)
            return torch.from_numpy(mixed.astype(np.int64)).reshape(tuple(size))

        token = BITS_SOURCE.set(bits)
        try:
            with torch.random.fork_rng(devices=[]), intercepting(_with_builds_numbers):
                torch.default_generator.manual_seed(_SENTINEL_SEED)
                yield
        finally:
            BITS_SOURCE.reset(token)
        self._draws = draws
