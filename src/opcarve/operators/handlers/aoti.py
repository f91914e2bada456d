"""AOTInductor: a group of calls is compiled to C++ and loaded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opcarve.common.records.verdicts import Verdict
from opcarve.errors import first_line
from opcarve.operators.plan import Declined, Options, Runner

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call
    from opcarve.capture.partition import Partition


class Aoti:
    name = "aoti"
    runs_only = True

    def accepts(self, call: Call, options: Options) -> Verdict:
        import torch

        from opcarve.common.torch_private.graphs import pytree

        if call.op == "higher_order::executorch_call_delegate":
            return Verdict("unsupported", reason="it would compile the original graph; put `delegate` in the order")
        values = pytree.tree_leaves([node.meta.get("val") for node in (call.node, *call.node.all_input_nodes)])
        if others := [each.device.type for each in values if torch.is_tensor(each) and each.device.type != "cpu"]:
            return Verdict("unsupported", reason=f"a tensor is on {others[0]}, not on the CPU")
        return Verdict("supported")

    def prepare(self, piece: Partition, options: Options) -> Runner:
        import os

        import torch

        from opcarve.capture.eager.layouts import axis_order, in_order
        from opcarve.capture.export.tracing import quiet_torch
        from opcarve.common.folder_cache import open_cached
        from opcarve.native.toolchain.compilers import program_identity
        from opcarve.native.toolchain.cpus import runnable_cpus
        from opcarve.operators.vendors import aoti

        for node in (*piece.inputs, *piece.outputs):
            if not torch.is_tensor(node.meta.get("val")):
                calls = [call for call in piece.calls if call.node is node or node in call.node.all_input_nodes]
                raise Declined("only tensors cross into and out of AOTInductor's code", calls)
        # Inductor compiles with -march=native, which a level does not describe.
        machine = runnable_cpus(), dict(torch.cpu.get_capabilities()), torch.get_num_threads()
        try:
            with quiet_torch():
                run = open_cached(
                    piece.key(self.name, program_identity([os.environ.get("CXX", "g++")]), machine),
                    lambda folder: aoti.compile_package(piece.program, folder / "piece.pt2"),
                    lambda folder: aoti.load(folder / "piece.pt2"),
                )
        except Exception as error:
            raise Declined(first_line(error)) from error
        orders = [axis_order(node.meta["val"]) for node in piece.inputs]

        def runner(*inputs: Any) -> Any:
            return run(list(map(in_order, inputs, orders)))

        return runner


HANDLER = Aoti()
