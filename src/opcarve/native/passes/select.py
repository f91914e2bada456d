"""Offer each typed step to the drivers in order, and put the kernels of the first that suits it in its place."""

from opcarve.native.ir.building import assign, building
from opcarve.native.ir.program import Map, Program
from opcarve.native.ir.steps import TypedStep
from opcarve.native.kernels import DRIVERS, SMALL_DRIVERS
from opcarve.native.kernels.convolution.winograd import DRIVER as WINOGRAD


def select_drivers(program: Program, winograd: bool, small: bool) -> None:
    drivers = [each for each in (SMALL_DRIVERS if small else DRIVERS) if winograd or each is not WINOGRAD]
    # A driver may give typed steps of its own, as attention in plain loops does.
    while any(isinstance(step, TypedStep) for step in program.steps):
        steps, program.steps = program.steps, []
        with building(program) as builder:
            for step in steps:
                if isinstance(step, TypedStep):
                    driver = next(each for each in drivers if isinstance(step, each.step) and each.suits(step))
                    builder.inherit_from(step)
                    assign(step.out, driver.expand(step))
                else:
                    program.steps.append(step)
    program.definitions = {each.out: each.store for each in program.kernels if isinstance(each, Map)}
