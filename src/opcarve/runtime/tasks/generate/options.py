"""The options of a reply, as the library's `NAME_generate_options`. The library checks their ranges."""

import ctypes
import secrets
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from ....errors import InputError

NOT_SET = -1
_INTEGERS = ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "top_k")
_FLOATS = ("repetition_penalty", "temperature", "top_p", "min_p")
_NAMES = (*_INTEGERS, *_FLOATS, "seed", "do_sample")
_PROBABILITIES = ("top_p", "min_p")
_SAMPLING_FILTERS = ("top_k", *_PROBABILITIES)
_SEEDS = range(2**64 - 1)
"""To the library, the one remaining value means that no seed is set."""


class Options(ctypes.Structure):
    """The C struct `NAME_generate_options`."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _INTEGERS),
        *((name, ctypes.c_double) for name in _FLOATS),
        ("seed", ctypes.c_uint64),
        ("do_sample", ctypes.c_bool),
    )


def checked_option(name: str, value: Any) -> bool | int | float:
    """Return an option's value as the Python type of its C field, or refuse it if the field cannot hold it."""
    if name not in _NAMES:
        raise InputError(f"generation has no option {name}; it has {', '.join(_NAMES)}")
    is_bool = isinstance(value, bool | np.bool_)
    if name == "do_sample":
        if is_bool:
            return bool(value)
        wanted = "True or False"
    elif name in _FLOATS:
        largest: Any = 1 if name in _PROBABILITIES else sys.float_info.max
        if not is_bool and isinstance(value, Real) and not value < 0 and value <= largest:
            return float(value)
        wanted = "a finite number from 0 to 1" if name in _PROBABILITIES else "a finite number that is not negative"
    else:
        allowed = _SEEDS if name == "seed" else range(2**63)
        if not is_bool and isinstance(value, Integral) and int(value) in allowed:
            return int(value)
        wanted = "a whole number from 0 to 2**63 - 1"
    raise InputError(f"{name} is {value!r:.40}; give {wanted}")


def resolve_options(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """Return the model's defaults, overridden by those of the caller's options that are not None.

    Whether to sample, and the seed, are decided here, so that a library from any release does the same.
    """
    overrides = {
        name: checked_option(name, value) for name, value in given.items() if value is not None or name not in _NAMES
    }
    if "temperature" in overrides:
        overrides.setdefault("do_sample", True)
    options = Options(**{"seed": secrets.randbits(63), **defaults, **overrides})
    if not options.do_sample and "do_sample" not in overrides:
        for name in _SAMPLING_FILTERS:
            if overrides.get(name, defaults[name]) != defaults[name]:
                raise InputError(f"{name} applies only to sampling; give a temperature or do_sample=True as well")
    if not options.do_sample or options.temperature == 0:
        options.do_sample = False
        options.temperature = 0
    return options
