"""The half of `run` that takes a model, and so needs torch."""

import json
import os
import time
from collections.abc import Mapping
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


def _copies(leaves: list[Any]) -> list[Any]:
    return [each.detach().clone() if torch.is_tensor(each) else each for each in leaves]


def _arrays(value: Any, inputs: list[str]) -> dict[str, Any]:
    """The outputs that hold data, named as a build names them."""
    return {
        name: as_array(leaf.cpu().to_dense()) if torch.is_tensor(leaf) else np.asarray(leaf)
        for name, leaf in zip(output_names(value, inputs), pytree.tree_leaves(value), strict=True)
        if isinstance(leaf, int | float) or (torch.is_tensor(leaf) and not leaf.is_meta)
    }


def _read_arrays(path: str | os.PathLike[str], captured: Captured) -> dict[str, Any]:
    """A file's arrays in the examples' dtypes, by the same rules as for a build."""
    tensors = {name: example for name, example in captured.inputs.items() if torch.is_tensor(example)}
    arrays = read_inputs(path, list(captured.inputs), list(tensors))
    for name in arrays.keys() & tensors.keys():
        arrays[name] = readable(name, arrays[name], as_array(torch.empty(0, dtype=tensors[name].dtype)).dtype)
    return arrays


def run_model(
    captured: Captured,
    handlers: Mapping[str, Executes],
    options: Options,
    input: str | os.PathLike[str] | None,
    source: str,
    profile: bool,
    trace: str | os.PathLike[str] | None,
    *,
    verify: bool = True,
) -> RunResult:
    arguments = Arguments(captured, has_variants=needs_variants(captured))
    if input is not None:
        source, leaves = os.fspath(input), arguments.by_name(_read_arrays(input, captured))
    else:
        leaves = arguments.checked(list(captured.inputs.values()))
    compiled = compile_captured(captured, handlers, options, verify=verify, is_called_at_once=True).graph_for(leaves)
    compiled.verify_on_copies(leaves)  # Apart from the run that is timed.
    spare = _copies(leaves) if profile or trace else []
    versions = [version_of(each) if torch.is_tensor(each) else None for each in leaves]
    start = time.perf_counter()
    results = compiled.run(leaves)
    milliseconds = (time.perf_counter() - start) * 1e3
    value = compiled.unflatten(results)
    arrays = _arrays(value, arguments.names)
    for name, leaf, version in zip(arguments.names, leaves, versions, strict=True):
        if version is not None and version_of(leaf) != version and not leaf.is_meta:
            arrays[name] = as_array(leaf.cpu())
    measured = profiling.measure(compiled, spare) if profile or trace else None
    if measured and trace:
        write_text(trace, json.dumps(profiling.trace(measured)))
    return RunResult(
        model=captured.label,
        inputs=source,
        milliseconds=milliseconds,
        outputs=(),
        value=value,
        arrays=arrays,
        plan=compiled.plan,
        profile=measured if profile else None,
    )
