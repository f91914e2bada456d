"""opcarve's own build, through `opcarve.load`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.benchmarking.inputs import Input
from opcarve.benchmarking.peer import Peer, Session, Settings
from opcarve.common.records.bench import OURS

if TYPE_CHECKING:
    from opcarve.capture.model import Captured


_FLOPS = "flops"


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, dict | tuple | list):
        return [leaf for child in (result.values() if isinstance(result, dict) else result) for leaf in _leaves(child)]
    return [result]


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    import opcarve

    options = {} if settings.precision == "float32" else {"precision": settings.precision}
    with opcarve.record_metrics() as recording:
        built = opcarve.build(captured, out=folder / "build", cpu=settings.cpu, **options)
    (folder / _FLOPS).write_text(str(recording.native.flops), encoding="ascii")
    return f"{settings.precision} for {built.cpu}"


def kernel_flops(folder: Path) -> int:
    """What the prepared build's kernels compute. With Winograd's convolution, that is less than the model states."""
    return int((folder / _FLOPS).read_bytes())


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    from opcarve import runtime

    network = runtime.load(folder / "build", threads)
    feeds = {each.name: each.value for each in inputs if each.variable}
    return Session(partial(network.run, feeds), lambda outputs: _leaves(network.structure(outputs)))


PEER = Peer(
    OURS,
    prepare,
    load,
    ("opcarve",),
    ("*/build/libmodel.so",),
    reduced_precisions=("float16", "bfloat16", "int8", "int4"),
    keepable=False,
)
