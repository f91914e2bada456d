"""The user's choices that change how a build rounds."""

from dataclasses import dataclass

import torch

from opcarve.native.kernels.formats import PRECISIONS, Precision


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """An Arithmetic holds the choices that change how a result is rounded."""

    precision: str = "float32"
    """A key of `PRECISIONS`."""
    winograd: bool = True
    max_weights: int | None = None
    """The most bytes that the weights file may have."""
    error_allowance: float = 1.0
    """The estimated error that int8 convolutions may add, in the units of precision/sensitivity.py."""
    has_bfloat16: bool = False
    """Whether a CPU that the build is for may multiply bfloat16 faster than float32."""

    @property
    def rules(self) -> Precision:
        """The formats and defaults of its precision."""
        return PRECISIONS[self.precision]

    @property
    def is_quantised(self) -> bool:
        """Whether weights may lose precision, be it to integers or to 16-bit floats."""
        return self.precision != "float32" or self.max_weights is not None

    @property
    def error_bound(self) -> float | None:
        """The default of `--error-bound`. Under `--max-weights` it is int4's, since weights may go down to 4 bits."""
        return self.rules.error_bound if self.max_weights is None else PRECISIONS["int4"].error_bound

    @property
    def constant_dtype(self) -> torch.dtype | None:
        """The type that large float32 constants are rounded to, or None if they stay as they are."""
        if self.rules.constant_dtype is None and self.max_weights is not None:
            return torch.float16
        return self.rules.constant_dtype


FULL_PRECISION = Arithmetic()
