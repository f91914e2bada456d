"""ExecuTorch, with all that XNNPACK takes delegated to it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.benchmarking.inputs import Input, inputs_of
from opcarve.benchmarking.peer import Peer, Session, Settings
from opcarve.errors import OpcarveError

if TYPE_CHECKING:
    from opcarve.capture.model import Captured


def _dense(leaf: Any) -> Any:
    """The runtime takes two layouts only."""
    import torch

    taken = not isinstance(leaf, torch.Tensor) or leaf.is_contiguous(memory_format=torch.channels_last)
    return leaf if taken else leaf.contiguous()


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils import configs

    from opcarve.capture.graph.signature import user_inputs, user_outputs
    from opcarve.operators.vendors.executorch.programs import explain

    for node in user_inputs(captured.program):  # This process's own copy, lowered for the layout that it will get.
        node.meta["val"] = _dense(node.meta.get("val"))
    edge = exir.to_edge_transform_and_lower(
        captured.program,
        transform_passes=configs.get_transform_passes(),
        partitioner=[XnnpackPartitioner()],
        compile_config=configs.get_xnnpack_edge_compile_config(),
    )
    with (folder / "model.pte").open("wb") as file:
        edge.to_executorch(configs.get_xnnpack_executorch_backend_config()).write_to_file(file)
    (folder / "outputs.txt").write_text(str(len(user_outputs(captured.program))), encoding="utf-8")
    logged = os.fstat(2).st_size  # A preparation's output goes to a file.
    try:
        load(folder, settings.threads, inputs_of(captured)).run()
    except RuntimeError as error:
        raise OpcarveError(explain(error, os.pread(2, 1 << 20, logged).decode(errors="replace"))) from error
    return "XNNPACK delegate"


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    # `executorch.runtime` wraps this binding and imports the whole exporter, which would swamp the cold start.
    import torch
    from executorch.extension.pybindings import _portable_lib as runtime

    torch.set_num_threads(threads)
    runtime._unsafe_reset_threadpool(threads)  # The only way to size its pool, and safe before a model loads.
    program = runtime._load_program(str(folder / "model.pte"), program_verification=runtime.Verification.Minimal)
    method = program.load_method("forward")
    count = int((folder / "outputs.txt").read_text(encoding="utf-8"))
    leaves = [_dense(each.for_torch()) for each in inputs]

    def run(owner: Any = program) -> Any:
        """The method points into the program, and does not keep it alive."""
        return method(leaves, clone_outputs=False)

    return Session(run, lambda outputs: outputs[len(outputs) - count :])  # Inputs that it wrote to come first.


# libtorch is loaded for the Python binding's sake; a deployed ExecuTorch does without it.
PEER = Peer("executorch", prepare, load, ("executorch", "torch"), ("*/executorch/*",), extra="executorch")
