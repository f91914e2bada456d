"""Holds what the user chose for one check."""

import math
from dataclasses import dataclass

from opcarve.errors import InputError

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Settings:
    """The settings are the options of `check`, validated."""

    quick: bool = False
    timeout: float = DEFAULT_TIMEOUT
    """One attempt of one tool may take this many seconds."""
    rtol: float | None = None
    atol: float | None = None
    cache: bool = True
    verbose: bool = False

    def __post_init__(self) -> None:
        if not self.timeout > 0:  # NaN fails this too.
            raise InputError(f"--timeout {self.timeout:g} is not a time; give a number of seconds above 0")
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"--{name} {value:g} is not a tolerance; give a finite number, 0 or more")
