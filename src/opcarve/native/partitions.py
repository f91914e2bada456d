"""A piece of a model as a compiled library that takes and returns tensors."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from time import perf_counter_ns
from typing import Any
from weakref import WeakSet

import torch

from opcarve import native
from opcarve.capture.graph.calls import Call, is_random
from opcarve.capture.partition import Partition
from opcarve.common.cache import digest
from opcarve.common.folder_cache import open_cached
from opcarve.common.records import manifest
from opcarve.common.records.metrics import CompilerMetrics, metrics_from_json
from opcarve.common.records.profile import Span
from opcarve.common.records.verdicts import Site
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.symbolic_sizes import depends_on_data
from opcarve.errors import first_line
from opcarve.native import costs
from opcarve.native.arithmetic import FULL_PRECISION, Arithmetic
from opcarve.native.emit.folder import write_manifest, write_sources
from opcarve.native.frontend.cache import FrontendCache
from opcarve.native.frontend.lower import Lowered, lower
from opcarve.native.precision.allocation import allocator_for
from opcarve.native.toolchain.compilers import Toolchain, find_toolchain, program_identity
from opcarve.native.toolchain.cpus import resolve_cpu
from opcarve.reference.samples import Sample
from opcarve.runtime import Network, trees

log = logging.getLogger(__name__)

NAME = "model"

_pool_users: "defaultdict[int, WeakSet[Network]]" = defaultdict(WeakSet)
"""The living pieces, by the number of threads that they asked for. Those of one number share their threads."""


class PartitionRefused(Exception):
    """The compiler cannot take these calls of a partition, or if there are none, the partition as a whole."""

    def __init__(self, reason: str, calls: Sequence[Call] = ()) -> None:
        super().__init__(reason)
        self.calls = calls


@cache
def _shipped_code() -> str:
    """A key for every file of the compiler that is not Python. A piece's own key covers the Python."""
    package = Path(native.__file__).parent
    paths = sorted(path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return digest({str(path.relative_to(package)): path.read_bytes().hex() for path in paths if path.suffix != ".py"})


def _load_on_shared_threads(folder: Path, threads: int) -> Network:
    earlier = next(iter(_pool_users[threads]), None)
    network = Network(folder, threads if earlier is None else 1)
    if earlier is not None:
        network.use_threads_of(earlier)
    _pool_users[threads].add(network)
    return network


def write_library(
    entries: Mapping[str, Lowered],
    folder: Path,
    toolchain: Toolchain,
    cpu: str,
    arithmetic: Arithmetic = FULL_PRECISION,
    samples: Sequence[Sample] = (),
) -> CompilerMetrics:
    """Leave in `folder` only what `Network` loads. The manifest also holds each step's calls, and the costs."""
    allocator = allocator_for(entries, arithmetic, samples)
    written = write_sources(entries, folder, NAME, cpu, arithmetic=arithmetic, revise=allocator)
    log.info("compiling %d kernels for %s", len(written.kernels), cpu)
    toolchain.compile(folder, NAME, cpu, library_only=True, symbols=costs.SYMBOLS)
    metrics = costs.measure(folder, written)
    origins = [[asdict(each) for each in row.kernel.origins] if row.kernel else [] for row in written.tables.rows]
    write_manifest(folder, written, step_origins=origins, metrics=asdict(metrics))
    for path in list(folder.iterdir()):
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in (manifest.FILE, f"lib{NAME}.so", f"{NAME}.weights"):
            path.unlink()
    return metrics


def _lowered(piece: Partition, cache: FrontendCache) -> Lowered:
    try:
        lowered = lower(piece.captured, cache.decomposed(piece.captured))
    except Exception as error:
        raise PartitionRefused(f"its piece cannot be lowered: {first_line(error)}") from error
    if lowered.refusals:
        first, reason = next(iter(lowered.refusals.items()))
        refused = {(call.op, call.site) for call, why in lowered.refusals.items() if call and why == reason}
        raise PartitionRefused(reason, [call for call in piece.calls if first and (call.op, call.site) in refused])
    return lowered


def _reads_data_dependent_size(call: Call) -> bool:
    values = pytree.tree_leaves([node.meta.get("val") for node in call.node.all_input_nodes])
    symbolic = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    return any(depends_on_data(value) for value in values if isinstance(value, symbolic))


def prepare(piece: Partition, threads: int, cache: FrontendCache) -> "NativeRunner":
    if random := [call for call in piece.calls if is_random(call.node)]:
        raise PartitionRefused(
            "beside PyTorch, random numbers come from its generator, so that its seed decides them", random
        )
    if not piece.whole and (unsized := [call for call in piece.calls if _reads_data_dependent_size(call)]):
        raise PartitionRefused(
            "it takes a size or a number that depends on the data, which may come from another piece", unsized
        )
    toolchain, cpu = find_toolchain(), resolve_cpu("native")
    # The library's messages and its manifest name the model's lines.
    sites = [asdict(call.site) for call in piece.calls]
    try:
        key = piece.key("native", program_identity(toolchain.compiler), cpu, _shipped_code(), sites)
    except (TypeError, RuntimeError) as error:
        raise PartitionRefused(f"its piece has no native form: {first_line(error)}") from error

    def fill(folder: Path) -> None:
        write_library({manifest.UNNAMED_ENTRY: _lowered(piece, cache)}, folder, toolchain, cpu)

    network = open_cached(key, fill, lambda folder: _load_on_shared_threads(folder, threads))
    return NativeRunner(network, piece.outputs)


class NativeRunner:
    """Tensors cross as NumPy views of the same memory."""

    has_own_threads = True

    def __init__(self, network: Network, outputs: Sequence[Any]) -> None:
        self._network = network
        self.metrics = metrics_from_json(network.manifest["metrics"])
        leaves = [leaf for _, tree in network.manifest["parameters"] for leaf in trees.leaves(tree)]
        self._inputs = [(place, name) for place, (kind, name) in enumerate(leaves) if kind in ("tensor", "size")]
        dtypes = [getattr(getattr(node, "meta", {}).get("val"), "dtype", None) for node in outputs]
        self._outputs = [
            (*leaf, dtype) for leaf, dtype in zip(trees.leaves(network.manifest["result"]), dtypes, strict=True)
        ]

    def __call__(self, *inputs: Any) -> list[Any]:
        arrays = self._network.run({name: inputs[place] for place, name in self._inputs})
        results: list[Any] = []
        for kind, content, dtype in self._outputs:
            if kind == "tensor":
                tensor = torch.from_numpy(arrays[content])
                results.append(tensor if tensor.dtype is dtype else tensor.to(dtype))  # NumPy has no bfloat16.
            elif kind == "number":
                results.append(arrays[content].item())
            else:
                results.append(float(content) if kind == "float" else content)
        return results

    def reset(self) -> None:
        self._network.reset()

    def profile(self, *inputs: Any) -> tuple[list[Any], list[Span]]:
        ends: list[tuple[int, int]] = []
        self._network.observe(lambda step, _: ends.append((step, perf_counter_ns())))
        try:
            start = perf_counter_ns()
            results = self(*inputs)
        finally:
            self._network.observe(None)
        spans, document = [], self._network.manifest
        for step, end in ends:
            if name := document["steps"][step]:
                origins = document["step_origins"][step]
                operators = tuple(dict.fromkeys(each["op"] for each in origins))
                sites = tuple(dict.fromkeys(Site(**each["site"]) for each in origins))
                spans.append(Span(name, operators, sites, start, end))
            start = end
        return results, spans
