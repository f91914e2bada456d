"""This peer is opcarve's own build, run through `opcarve.load`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.benchmarking.inputs import Input, named_values
from opcarve.benchmarking.peer import Peer, Session, Settings
from opcarve.common.records.bench import OURS

if TYPE_CHECKING:
    from opcarve.capture.model import Captured


_FLOPS_FILE = "flops"


def _leaves(result: Any) -> list[Any]:
    """Flatten a result as torch's pytree would, since this process has no torch."""
    if isinstance(result, dict):
        return _leaves(list(result.values()))
    if isinstance(result, tuple | list):
        return [leaf for child in result for leaf in _leaves(child)]
    return [result]


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    """Build the model, and note how many FLOPs its kernels take."""
    import opcarve

    with opcarve.record_metrics() as recording:
        built = opcarve.build(captured, out=folder / "build", cpu=settings.cpu, precision=settings.precision)
    (folder / _FLOPS_FILE).write_text(str(recording.native.flops), encoding="ascii")
    return f"{settings.precision} for {built.cpu}"


def kernel_flops(folder: Path) -> int:
    """Return the FLOPs of the prepared build's kernels, which Winograd convolution makes fewer than the model's."""
    return int((folder / _FLOPS_FILE).read_bytes())


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    """Load the build."""
    from opcarve import runtime

    network = runtime.load(folder / "build", threads)
    feeds = named_values(inputs)
    return Session(partial(network.run, feeds), lambda outputs: _leaves(network.structure(outputs)))


PEER = Peer(
    name=OURS,
    prepare=prepare,
    load=load,
    distributions=("opcarve",),
    libraries=("*/build/libmodel.so",),
    reduced_precisions=("float16", "bfloat16", "int8", "int4"),
    keepable=False,
)
