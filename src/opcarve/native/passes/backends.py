"""What each kind of target makes of a program: its drivers, its passes, its loops and its weights' layouts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opcarve.native.ir.weights import Format, Weight
from opcarve.native.kernels import DRIVERS, SMALL_DRIVERS
from opcarve.native.kernels.driver import Driver
from opcarve.native.passes.schedule import SCALAR_LOOPS, VECTOR_LOOPS, LoopStyle
from opcarve.native.toolchain.targets import Target


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A Backend holds all that differs between targets until the C is printed."""

    drivers: tuple[Driver[Any], ...]
    """A typed step goes to the first of these that suits it."""
    skipped_passes: tuple[str, ...]
    """The passes in `pipeline.py` that it does not run."""
    loops: LoopStyle
    transforms_weights: bool
    """Whether its drivers read weights that were rotated, or transformed for Winograd's convolution."""
    offered_format: Callable[[Format], Format]
    """Returns the format to offer in place of one of the precision's."""
    stored_format: Callable[[Format, Weight], Format | None]
    """Returns how to store a weight, given the format that was chosen for it."""

    def runs(self, pass_name: str) -> bool:
        return pass_name not in self.skipped_passes


SIMD_CPU = Backend(
    drivers=DRIVERS,
    skipped_passes=("sums",),
    loops=VECTOR_LOOPS,
    transforms_weights=True,
    offered_format=lambda offered: offered,
    stored_format=lambda chosen, _: chosen,
)

MICROCONTROLLER = Backend(
    drivers=SMALL_DRIVERS,
    skipped_passes=("parts", "transposes", "depthwise blocks"),
    loops=SCALAR_LOOPS,
    transforms_weights=False,
    offered_format=lambda offered: offered.offered_without_simd(),
    stored_format=lambda chosen, weight: chosen.stored_without_simd(weight),
)
"""The backend of a core with little memory, one thread and no vectors of floats. It trades speed for memory."""


def backend_for(target: Target) -> Backend:
    return MICROCONTROLLER if target.microcontroller else SIMD_CPU
