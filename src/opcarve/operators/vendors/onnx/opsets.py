"""Lists the opsets that each ONNX exporter writes, and parses and prints them."""

from collections.abc import Sequence
from itertools import groupby

from opcarve.errors import InputError

OPSETS = range(18, 24)
LEGACY_OPSETS = range(7, 21)
DEFAULT_OPSET = 20
ONNX_PACKAGES = ("onnx", "onnxscript", "onnx-ir")
"""What the exporters write depends on the versions of these packages."""


def parse_opset(target: str, argument: str, valid: range) -> int:
    """Return the opset in `TARGET:ARGUMENT`, or raise an InputError that lists the valid ones."""
    if argument not in map(str, valid):
        raise InputError(f"{target} has no opset {argument!r}; choose from {', '.join(map(str, valid))}")
    return int(argument)


def opset_text(opsets: Sequence[int]) -> str:
    """Return rising opsets as runs, such as `7-8, 11-20`."""
    # Within a run, an opset less its index stays the same.
    runs = [[opset for _, opset in run] for _, run in groupby(enumerate(opsets), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
