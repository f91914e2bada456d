"""Offers each typed step to the drivers in order, and replaces it by the kernels of the first that suits it."""

from collections.abc import Sequence
from typing import Any

from opcarve.native.ir.building import assign, building
from opcarve.native.ir.program import Map, Program
from opcarve.native.ir.steps import TypedStep
from opcarve.native.kernels.convolution.winograd import DRIVER as WINOGRAD
from opcarve.native.kernels.driver import Driver


def select_drivers(program: Program, drivers: Sequence[Driver[Any]], winograd: bool) -> None:
    """Replace every typed step by kernels, and note what each buffer is before fusion changes that."""
    allowed = [driver for driver in drivers if winograd or driver is not WINOGRAD]
    # A driver may add typed steps of its own, as attention in plain loops does.
    while any(isinstance(step, TypedStep) for step in program.steps):
        steps, program.steps = program.steps, []
        with building(program) as builder:
            for step in steps:
                if isinstance(step, TypedStep):
                    chosen = next(driver for driver in allowed if isinstance(step, driver.step) and driver.suits(step))
                    builder.inherit_from(step)
                    assign(step.out, chosen.expand(step))
                else:
                    program.steps.append(step)
    program.definitions = {kernel.out: kernel.store for kernel in program.kernels if isinstance(kernel, Map)}
