"""Defines the handler `aoti`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opcarve.common.records.verdicts import Verdict
from opcarve.errors import first_line
from opcarve.operators.plan import DELEGATE_CALL, Declined, Options, Runner

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.partition import Partition


class Aoti:
    """This handler has AOTInductor compile a partition to C++, and loads the result."""

    name = "aoti"
    runs_only = True

    def accepts(self, call: Call, options: Options) -> Verdict:
        import torch

        from opcarve.common.torch_private.graphs import pytree

        if call.op == DELEGATE_CALL:
            return Verdict("unsupported", reason="it would compile the original graph; put `delegate` in the order")
        values = pytree.tree_leaves([node.meta.get("val") for node in (call.node, *call.node.all_input_nodes)])
        for value in values:
            if torch.is_tensor(value) and value.device.type != "cpu":
                return Verdict("unsupported", reason=f"a tensor is on {value.device.type}, not on the CPU")
        return Verdict("supported")

    def prepare(self, partition: Partition, options: Options) -> Runner:
        import os

        import torch

        from opcarve.capture.eager.layouts import axis_order, in_order
        from opcarve.capture.export.tracing import quiet_torch
        from opcarve.common.folder_cache import open_cached
        from opcarve.native.toolchain.compilers import program_identity
        from opcarve.native.toolchain.cpus import runnable_cpus
        from opcarve.operators.vendors import aoti

        for node in (*partition.inputs, *partition.outputs):
            if not torch.is_tensor(node.meta.get("val")):
                calls = [call for call in partition.calls if call.node is node or node in call.node.all_input_nodes]
                raise Declined("only tensors cross into and out of AOTInductor's code", calls)
        # Inductor compiles with -march=native, which an ISA level does not describe.
        machine = runnable_cpus(), dict(torch.cpu.get_capabilities()), torch.get_num_threads()
        try:
            with quiet_torch():
                compiled = open_cached(
                    partition.key(self.name, program_identity([os.environ.get("CXX", "g++")]), machine),
                    lambda folder: aoti.compile_package(partition.program, folder / "partition.pt2"),
                    lambda folder: aoti.load(folder / "partition.pt2"),
                )
        except Exception as error:
            raise Declined(first_line(error)) from error
        # The compiled code takes for granted the strides that it was traced with.
        axis_orders = [axis_order(node.meta["val"]) for node in partition.inputs]

        def runner(*inputs: Any) -> Any:
            return compiled(list(map(in_order, inputs, axis_orders)))

        return runner


HANDLER = Aoti()
