"""Joins the calls of a depthwise convolution and of the products around it into one call (depthwise_block.h)."""

from dataclasses import dataclass, replace

import torch

from opcarve.native import headers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index, Symbolic, at_most, total
from opcarve.native.ir.lanes import PANEL
from opcarve.native.ir.program import DriverCall, JobField, Store
from opcarve.native.kernels.convolution.depthwise import table_floats
from opcarve.native.kernels.driver import padded

_CONSTANTS = headers.constants("matmul.h") | headers.constants("depthwise.h") | headers.constants("depthwise_block.h")


def sizes_of(call: DriverCall) -> dict[str, Index]:
    """Return the fields of a call's job that are sizes."""
    return {name: value for name, value in call.job.items() if isinstance(value, int | Symbolic)}


def can_expand(call: DriverCall) -> bool:
    """Return whether a call is one float32 product whose rows a block can read.

    Such a row is one run of floats, or a few short ones, as in the first convolution of a network.
    """
    if call.driver != "matmul":
        return False
    sizes = sizes_of(call)
    runs = sizes["taps[2].count"]
    is_one_matrix = sizes["batches"] == sizes["taps[0].count"] == sizes["taps[1].count"] == 1
    has_short_runs = runs == 1 or at_most(runs * sizes["depth"], _CONSTANTS["OC_BLOCK_DEPTH"])
    return is_one_matrix and has_short_runs and at_most(1, sizes["depth"])


def can_project(call: DriverCall) -> bool:
    """Return whether a call is one float32 product, each of whose rows is one run of floats."""
    return can_expand(call) and call.job["taps[2].count"] == 1


def _in_place(epilogue: Store) -> Store:
    """Return an epilogue that leaves its results in the tile."""
    return replace(epilogue, out=Buffer((), torch.float32, "tile"), index=epilogue.variables[1:])


def _product_fields(call: DriverCall) -> dict[str, JobField]:
    """Return the fields of an `oc_block_product` that the expansion and the projection both have."""
    sizes = sizes_of(call)
    fields = {name: call.job[name] for name in ("columns", "depth", "right")}
    if sizes["taps[2].count"] != 1:
        fields |= {"extra_runs": sizes["taps[2].count"] - 1, "gap": sizes["taps[2].step"] - sizes["depth"]}
    return fields


@dataclass(frozen=True)
class DepthwiseBlock:
    """A DepthwiseBlock holds a depthwise convolution's call, and the products before and after it that join it."""

    expand: DriverCall | None
    depthwise: DriverCall
    project: DriverCall | None

    @property
    def calls(self) -> list[DriverCall]:
        return [call for call in (self.expand, self.depthwise, self.project) if call]

    @property
    def window_rows(self) -> Index:
        """How many input rows the window spans, all of which the ring buffer holds."""
        sizes = sizes_of(self.depthwise)
        return (sizes["down.taps"] - 1) * sizes["down.dilation"] + 1

    def _job(self) -> dict[str, JobField]:
        depthwise = dict(self.depthwise.job)
        stages = {"expand": {}, "depthwise": depthwise}
        if self.expand:
            left, finish = self.expand.job["left"], _in_place(self.expand.store)
            stages["expand"] = _product_fields(self.expand) | {"left": left, "finish": finish}
            del depthwise["image"]
        if self.project:
            depthwise["finish"] = _in_place(self.depthwise.store)
            stages["project"] = _product_fields(self.project)
        return {f"{stage}.{name}": value for stage, fields in stages.items() for name, value in fields.items()}

    def _scratch(self) -> Index:
        sizes = sizes_of(self.depthwise)
        pixel = padded(sizes["columns"])
        ring_state, zeros = PANEL, pixel
        ring = self.window_rows * (sizes["across.input"] + 1) * pixel if self.expand else 0
        projected = _CONSTANTS["OC_MAX_STRIP_ROWS"] * padded(sizes_of(self.project)["columns"]) if self.project else 0
        sums = (sizes["across.output"] + _CONSTANTS["OC_DEPTHWISE_PIXELS"]) * pixel
        return total((ring_state, zeros, ring, projected, sums, table_floats(sizes)))

    def as_one_call(self) -> DriverCall:
        """Return a call that computes all that the block's calls do, and stores only the last one's result."""
        return DriverCall(
            self.calls[-1].store,
            region=self.depthwise.region,
            kind="depthwise_block",
            driver="depthwise_block",
            headers=("depthwise_block.h",),
            job=self._job(),
            scratch=self._scratch(),
            flops=total(call.flops for call in self.calls),
        )
