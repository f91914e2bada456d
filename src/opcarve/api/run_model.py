"""This module is the half of `run` that takes a model, and so needs torch."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opcarve.api.compile import compile_captured
from opcarve.capture.model import Captured
from opcarve.common.compare import as_array
from opcarve.common.files import write_text
from opcarve.common.records.run import RunResult
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.programs import version_of
from opcarve.operators.execution import profile as profiling
from opcarve.operators.execution.arguments import Arguments
from opcarve.operators.execution.variants import needs_variants
from opcarve.operators.execution.verification import output_names
from opcarve.operators.plan import Executes, Options
from opcarve.runtime.arrays import readable
from opcarve.runtime.npz import read_inputs


def _copies(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.detach().clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]


def _has_data(leaf: Any) -> bool:
    return torch.is_tensor(leaf) and not leaf.is_meta


def _output_arrays(value: Any, input_names: list[str]) -> dict[str, Any]:
    """Return the outputs that hold data, under the names that a build would give them."""
    arrays = {}
    for name, leaf in zip(output_names(value, input_names), pytree.tree_leaves(value), strict=True):
        if _has_data(leaf):
            arrays[name] = as_array(leaf.cpu().to_dense())
        elif isinstance(leaf, int | float):
            arrays[name] = np.asarray(leaf)
    return arrays


def _read_arrays(path: str | os.PathLike[str], captured: Captured) -> dict[str, Any]:
    """Return a file's arrays in the dtypes of the examples, converted by the same rules as for a build."""
    tensors = {name: example for name, example in captured.inputs.items() if torch.is_tensor(example)}
    arrays = read_inputs(path, list(captured.inputs), list(tensors))
    for name in arrays.keys() & tensors.keys():
        numpy_dtype = as_array(torch.empty(0, dtype=tensors[name].dtype)).dtype
        arrays[name] = readable(name, arrays[name], numpy_dtype)
    return arrays


def run_model(
    captured: Captured,
    handlers: Mapping[str, Executes],
    options: Options,
    input_file: str | os.PathLike[str] | None,
    *,
    profile: bool,
    trace: str | os.PathLike[str] | None,
    verify: bool,
) -> RunResult:
    """Compile a graph, and time one run on the file's arrays or on its examples. A profile takes a run of its own."""
    arguments = Arguments(captured, has_variants=needs_variants(captured))
    if input_file is None:
        leaves = arguments.checked(list(captured.inputs.values()))
    else:
        leaves = arguments.by_name(_read_arrays(input_file, captured))
    compiled = compile_captured(captured, handlers, options, verify=verify, is_called_at_once=True).graph_for(leaves)
    compiled.verify_on_copies(leaves)  # Otherwise the run that is timed would include eager's.
    # The model may write to its inputs, which raises their versions, so a profile needs copies from before the run.
    profile_leaves = _copies(leaves) if profile or trace else None
    tensors = {name: leaf for name, leaf in zip(arguments.names, leaves, strict=True) if _has_data(leaf)}
    versions = {name: version_of(tensor) for name, tensor in tensors.items()}

    start = time.perf_counter()
    results = compiled.run(leaves)
    milliseconds = 1000 * (time.perf_counter() - start)

    value = compiled.unflatten(results)
    arrays = _output_arrays(value, arguments.names)
    arrays |= {name: as_array(tensor.cpu()) for name, tensor in tensors.items() if version_of(tensor) != versions[name]}
    measured = None if profile_leaves is None else profiling.measure(compiled, profile_leaves)
    if measured and trace:
        write_text(trace, json.dumps(profiling.trace(measured)))
    return RunResult(
        model=captured.label,
        inputs="its example inputs" if input_file is None else os.fspath(input_file),
        milliseconds=milliseconds,
        outputs=(),
        value=value,
        arrays=arrays,
        plan=compiled.plan,
        profile=measured if profile else None,
    )
