"""Compiles a partition of a model, for `run` and `compile`, to a cached library that takes and returns tensors."""

import functools
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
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
from opcarve.native.arithmetic import FULL_PRECISION, Arithmetic
from opcarve.native.compiler import generate_sources, generate_weights
from opcarve.native.emit.manifest import write_manifest
from opcarve.native.frontend.cache import FrontendCache
from opcarve.native.frontend.lower import Lowered, lower
from opcarve.native.library import compile_library
from opcarve.native.settings import Settings
from opcarve.native.toolchain.compilers import Toolchain, find_toolchain, program_identity
from opcarve.native.toolchain.cpus import resolve_cpu
from opcarve.reference.samples import Sample
from opcarve.runtime import Network, trees

_pool_users: "defaultdict[int, WeakSet[Network]]" = defaultdict(WeakSet)
"""The live partitions, by the number of threads that they asked for. Those of one number share a thread pool."""


class PartitionRefused(Exception):
    """The compiler cannot take these calls of a partition, or if there are none, the partition as a whole."""

    def __init__(self, reason: str, calls: Sequence[Call] = ()) -> None:
        super().__init__(reason)
        self.calls = calls


@functools.cache
def _shipped_code() -> str:
    """Return a digest of every file of the compiler that is not Python. A partition's own key covers the Python."""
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
    graphs: Mapping[str, Lowered],
    folder: Path,
    toolchain: Toolchain,
    cpu: str,
    arithmetic: Arithmetic = FULL_PRECISION,
    samples: Sequence[Sample] = (),
) -> CompilerMetrics:
    """Compile graphs without verifying them, leave in `folder` only what `Network` loads, and return the costs.

    The manifest also holds those costs, and each step's calls.
    """
    settings = Settings(toolchain=toolchain, cpu=cpu, arithmetic=arithmetic, samples=samples, measures_costs=True)
    sources = generate_sources(graphs, folder, settings)
    generate_weights(sources, folder)
    costs = compile_library(sources, folder, library_only=True).costs
    assert costs, "one CPU of this machine can always be measured"
    origins = [list(map(asdict, row.kernel.origins)) if row.kernel else [] for row in sources.tables.rows]
    write_manifest(folder, sources, step_origins=origins, metrics=asdict(costs))
    needed = manifest.FILE, settings.target.library(settings.name), f"{settings.name}.weights"
    for path in list(folder.iterdir()):
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in needed:
            path.unlink()
    return costs


def _lower(partition: Partition, cache: FrontendCache) -> Lowered:
    """Lower a partition, or refuse the calls that share the first reason against it."""
    try:
        lowered = lower(partition.captured, cache.decomposed(partition.captured))
    except Exception as error:
        raise PartitionRefused(f"its partition cannot be lowered: {first_line(error)}") from error
    if not lowered.refusals:
        return lowered
    first_call, reason = next(iter(lowered.refusals.items()))
    if first_call is None:
        raise PartitionRefused(reason)
    # The lowering saw the partition's own graph, whose calls are copies of the model's.
    refused = {(call.op, call.site) for call, why in lowered.refusals.items() if call and why == reason}
    raise PartitionRefused(reason, [call for call in partition.calls if (call.op, call.site) in refused])


def _reads_data_dependent_size(call: Call) -> bool:
    values = pytree.tree_leaves([node.meta.get("val") for node in call.node.all_input_nodes])
    symbolic = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    return any(depends_on_data(value) for value in values if isinstance(value, symbolic))


def prepare(partition: Partition, threads: int, cache: FrontendCache) -> "NativeRunner":
    """Return a runner for a partition, from the disk's cache if it is there, or raise PartitionRefused."""
    if random := [call for call in partition.calls if is_random(call.node)]:
        reason = "beside PyTorch, random numbers come from its generator, so that its seed decides them"
        raise PartitionRefused(reason, random)
    if not partition.whole and (unsized := [call for call in partition.calls if _reads_data_dependent_size(call)]):
        reason = "it takes a size or a number that depends on the data, which may come from another partition"
        raise PartitionRefused(reason, unsized)
    toolchain, cpu = find_toolchain(), resolve_cpu("native")
    # The library's messages and its manifest name the model's lines, so those are part of the key.
    sites = [asdict(call.site) for call in partition.calls]
    try:
        key = partition.key("native", program_identity(toolchain.compiler), cpu, _shipped_code(), sites)
    except (TypeError, RuntimeError) as error:
        raise PartitionRefused(f"its partition has no native form: {first_line(error)}") from error

    def fill(folder: Path) -> None:
        write_library({manifest.UNNAMED_ENTRY: _lower(partition, cache)}, folder, toolchain, cpu)

    network = open_cached(key, fill, lambda folder: _load_on_shared_threads(folder, threads))
    return NativeRunner(network, partition.outputs)


class NativeRunner:
    """A NativeRunner calls a compiled partition. Tensors cross as NumPy views of the same memory."""

    has_own_threads = True

    def __init__(self, network: Network, outputs: Sequence[Any]) -> None:
        self._network = network
        self.metrics = metrics_from_json(network.manifest["metrics"])
        arguments = [leaf for _, tree in network.manifest["parameters"] for leaf in trees.leaves(tree)]
        self._inputs = [(index, name) for index, (kind, name) in enumerate(arguments) if kind in ("tensor", "size")]
        dtypes = [getattr(getattr(node, "meta", {}).get("val"), "dtype", None) for node in outputs]
        results = trees.leaves(network.manifest["result"])
        self._outputs = [(kind, content, dtype) for (kind, content), dtype in zip(results, dtypes, strict=True)]

    def __call__(self, *inputs: Any) -> list[Any]:
        arrays = self._network.run({name: inputs[index] for index, name in self._inputs})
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
        """Run once, and return the results with the time span of every kernel."""
        step_ends: list[tuple[int, int]] = []
        self._network.observe(lambda step, _: step_ends.append((step, perf_counter_ns())))
        try:
            start = perf_counter_ns()
            results = self(*inputs)
        finally:
            self._network.observe(None)
        spans = []
        for step, end in step_ends:
            if name := self._network.manifest["steps"][step]:
                origins = self._network.manifest["step_origins"][step]
                operators = tuple(dict.fromkeys(origin["op"] for origin in origins))
                sites = tuple(dict.fromkeys(Site(**origin["site"]) for origin in origins))
                spans.append(Span(name, operators, sites, start, end))
            start = end
        return results, spans
