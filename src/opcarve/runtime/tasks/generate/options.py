"""The options of a reply, as the library's `NAME_generate_options`. The library checks their ranges."""

import ctypes
import logging
import secrets
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from opcarve.errors import InputError

log = logging.getLogger(__name__)

NOT_SET = -1
COUNTS = ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "top_k")
NUMBERS = ("repetition_penalty", "temperature", "top_p", "min_p")
NAMES = (*COUNTS, *NUMBERS, "seed", "do_sample")
_RANGES = {**dict.fromkeys(COUNTS, range(2**63)), "seed": range(2**64)}
_LARGEST: Any = sys.float_info.max
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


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
    if name in NUMBERS and not is_flag and isinstance(value, Real) and abs(value) < _LARGEST:
        return float(value)
    if name in _RANGES and not is_flag and isinstance(value, Integral) and int(value) in _RANGES[name]:
        return int(value)
    wanted = "a whole number from 0 to 2**63 - 1" if name in _RANGES else "a finite number"
    raise InputError(f"{name} is {value!r:.40}; give {'True or False' if name == 'do_sample' else wanted}")


def options_of(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """An option that is None is left to the defaults."""
    own = {name: checked_option(name, value) for name, value in given.items() if value is not None or name not in NAMES}
    options = Options(**{"seed": secrets.randbits(64), **defaults, **own})
    if not options.do_sample and "do_sample" not in own and (idle := [name for name in _FOR_SAMPLING if name in own]):
        log.warning("%s has no effect without do_sample, which is off for this model", idle[0])
    return options
