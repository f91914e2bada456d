"""This peer is ExecuTorch, which delegates to XNNPACK all that XNNPACK takes."""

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

_PROGRAM_FILE = "model.pte"
_OUTPUT_COUNT_FILE = "outputs.txt"
_STDERR = 2
_MAX_LOG_BYTES = 1 << 20


def _in_accepted_layout(leaf: Any) -> Any:
    """Return a tensor as contiguous or channels-last, which are the only layouts that the runtime takes."""
    import torch

    if isinstance(leaf, torch.Tensor) and not leaf.is_contiguous(memory_format=torch.channels_last):
        return leaf.contiguous()
    return leaf


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    """Lower the model to a `.pte` file, and run that once, since a missing kernel shows only then."""
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils import configs

    from opcarve.capture.graph.signature import user_inputs, user_outputs
    from opcarve.operators.vendors.executorch.programs import explain

    # The program is lowered for the layouts that it will be given. Only this fork's copy of it changes.
    for node in user_inputs(captured.program):
        node.meta["val"] = _in_accepted_layout(node.meta.get("val"))
    edge = exir.to_edge_transform_and_lower(
        captured.program,
        transform_passes=configs.get_transform_passes(),
        partitioner=[XnnpackPartitioner()],
        compile_config=configs.get_xnnpack_edge_compile_config(),
    )
    with (folder / _PROGRAM_FILE).open("wb") as file:
        edge.to_executorch(configs.get_xnnpack_executorch_backend_config()).write_to_file(file)
    (folder / _OUTPUT_COUNT_FILE).write_text(str(len(user_outputs(captured.program))), encoding="utf-8")
    log_start = os.fstat(_STDERR).st_size  # In the fork, stderr is a file.
    try:
        load(folder, settings.threads, inputs_of(captured)).run()
    except RuntimeError as error:
        runtime_log = os.pread(_STDERR, _MAX_LOG_BYTES, log_start).decode(errors="replace")
        raise OpcarveError(explain(error, runtime_log)) from error
    return "XNNPACK delegate"


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    """Load the program's `forward` method."""
    # `executorch.runtime` wraps this binding and imports the whole exporter, which would swamp the cold start.
    import torch
    from executorch.extension.pybindings import _portable_lib as runtime

    torch.set_num_threads(threads)
    runtime._unsafe_reset_threadpool(threads)  # Nothing else sizes the pool, and it is safe before a model loads.
    program = runtime._load_program(str(folder / _PROGRAM_FILE), program_verification=runtime.Verification.Minimal)
    method = program.load_method("forward")
    output_count = int((folder / _OUTPUT_COUNT_FILE).read_text(encoding="utf-8"))
    leaves = [_in_accepted_layout(leaf.for_torch()) for leaf in inputs]

    def run(owner: Any = program) -> Any:
        """Run the method. `owner` keeps the program alive, which the method points into and does not own."""
        return method(leaves, clone_outputs=False)

    # The inputs that the model wrote to come before its outputs.
    return Session(run, lambda results: results[len(results) - output_count :])


PEER = Peer(
    name="executorch",
    prepare=prepare,
    load=load,
    distributions=("executorch", "torch"),
    libraries=("*/executorch/*",),  # libtorch is loaded only for the Python binding, and a deployment does without it.
    extra="executorch",
)
