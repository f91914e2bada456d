"""This module has the stand-in with which `frozen.py` follows where a model's Python state flows."""

import itertools
import re
from collections.abc import Iterable
from typing import Any, Self

from opcarve.common.torch_private.graphs import pytree

_MAX_BRANCHES = 3000
"""After this many branches an Unknown is always false, so that a loop on it ends."""
_IN_PLACE = re.compile(r"[^_]\w*_|__setitem__")


class ValueNeeded(BaseException):
    """The model needs an Unknown's value. This is no Exception, so that the model's own handlers let it pass."""


class Unknown:
    """An Unknown stands for any value. What is computed from it is unknown too, and its truth follows a pattern."""

    def __init__(self, pattern: Iterable[bool]) -> None:
        self._outcomes = itertools.islice(itertools.cycle(pattern), _MAX_BRANCHES)
        self.was_branched_on = False

    def __bool__(self) -> bool:
        self.was_branched_on = True
        return next(self._outcomes, False)

    def __len__(self) -> int:
        """Return a huge length or zero, by the pattern, so that a comparison with any limit goes both ways."""
        return 1 << 30 if self else 0

    def __format__(self, _: str) -> str:
        return "?"

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _IN_PLACE.fullmatch(function.__name__) or "out" in (kwargs or {}):
            raise ValueNeeded
        return next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls))

    def _propagate(self, *_: Any, **__: Any) -> Self:
        return self

    def _refuse(self, *_: Any) -> Any:
        raise ValueNeeded


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_PROPAGATING = (
    *_ARITHMETIC,
    *(f"r{name}" for name in _ARITHMETIC),
    *("lt", "le", "eq", "ne", "gt", "ge", "neg", "abs", "invert", "round"),
    *("call", "next", "contains", "getitem", "setitem", "delitem"),
)
_NEEDING_A_VALUE = ("index", "int", "float", "iter", "hash", "array")
for _name in _PROPAGATING:
    setattr(Unknown, f"__{_name}__", Unknown._propagate)
for _name in _NEEDING_A_VALUE:
    setattr(Unknown, f"__{_name}__", Unknown._refuse)
