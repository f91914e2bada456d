"""The formats that weights are stored in, and which of them each `--precision` offers."""

from opcarve.native.ir.weights import Format
from opcarve.native.kernels.formats.int8 import Int8Panels, Int8Rows
from opcarve.native.kernels.formats.panels import Float32
from opcarve.native.kernels.formats.winograd import Winograd

PRECISIONS: dict[str, tuple[Format, ...]] = {
    "float32": (),
    "int8": (Int8Rows(), Int8Panels()),
}
"""Each weight takes the first of these that suits it, and otherwise the first of `FULL`."""

FULL: tuple[Format, ...] = (Winograd(4), Winograd(2), Float32())
