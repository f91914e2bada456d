"""The options of a reply, as the library's `NAME_generate_options`. The library checks their ranges."""

import ctypes
import secrets
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from opcarve.errors import InputError

NOT_SET = -1
COUNTS = ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "top_k")
NUMBERS = ("repetition_penalty", "temperature", "top_p", "min_p")
NAMES = (*COUNTS, *NUMBERS, "seed", "do_sample")
_RANGES = {**dict.fromkeys(COUNTS, range(2**63)), "seed": range(2**64 - 1)}
"""To the library, the last seed means that none is set."""
_LARGEST: Any = sys.float_info.max
_SHARES = ("top_p", "min_p")
_FILTERS = ("top_k", *_SHARES)


class Options(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in COUNTS),
        *((name, ctypes.c_double) for name in NUMBERS),
        ("seed", ctypes.c_uint64),
        ("do_sample", ctypes.c_bool),
    )


def checked_option(name: str, value: Any) -> bool | int | float:
    if name not in NAMES:
        raise InputError(f"generation has no option {name}; it has {', '.join(NAMES)}")
    is_flag = isinstance(value, bool | np.bool_)
    if name == "do_sample" and is_flag:
        return bool(value)
    largest = 1 if name in _SHARES else _LARGEST
    if name in NUMBERS and not is_flag and isinstance(value, Real) and not value < 0 and value <= largest:
        return float(value)
    if name in _RANGES and not is_flag and isinstance(value, Integral) and int(value) in _RANGES[name]:
        return int(value)
    wanted = "a whole number from 0 to 2**63 - 1" if name in _RANGES else "a finite number that is not negative"
    if name in _SHARES:
        wanted = "a finite number from 0 to 1"
    raise InputError(f"{name} is {value!r:.40}; give {'True or False' if name == 'do_sample' else wanted}")


def options_of(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """An option that is None is left to the defaults.

    Whether to sample and the seed are settled here, so that a library from any release does the same.
    """
    own = {name: checked_option(name, value) for name, value in given.items() if value is not None or name not in NAMES}
    if "temperature" in own:
        own.setdefault("do_sample", True)
    options = Options(**{"seed": secrets.randbits(63), **defaults, **own})
    idle = [name for name in _FILTERS if own.get(name, defaults[name]) != defaults[name]]
    if idle and not options.do_sample and "do_sample" not in own:
        raise InputError(f"{idle[0]} applies only to sampling; give a temperature or do_sample=True as well")
    if not options.do_sample or options.temperature == 0:
        options.do_sample, options.temperature = False, 0
    return options
