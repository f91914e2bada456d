"""`run`: execute a build folder, or a model through ordered handlers. Only the second imports torch."""

import dataclasses
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opcarve.api.run_task import nothing_given
from opcarve.common.files import user_path
from opcarve.common.records import manifest
from opcarve.common.records.run import OutputSummary, RunResult
from opcarve.errors import InputError
from opcarve.runtime import Entry, load
from opcarve.runtime.npz import read_inputs, write_outputs
from opcarve.runtime.tasks.base import TaskNetwork

if TYPE_CHECKING:
    from opcarve.capture.model import Model
    from opcarve.capture.sizes import Dynamic, Shapes

File = str | os.PathLike[str] | None


def _made_up(entry: Entry) -> dict[str, Any]:
    """Seeded noise for floats, and ones for the rest, which serve as tokens, masks and divisors alike."""
    generator = np.random.default_rng(0)
    shapes = {port: entry.shape_of(port) for port in entry.inputs if port.default is None}
    return {
        port.name: np.asarray(generator.standard_normal(shape) if "float" in port.dtype else np.ones(shape), port.dtype)
        for port, shape in shapes.items()
    }


def _is_build(model: str | os.PathLike[str]) -> bool:
    """Any folder but a Hugging Face one, so that a damaged build is reported as one."""
    path = user_path(model)
    if os.fspath(model) == "demo" or not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a long name.
        return False
    return (path / manifest.FILE).exists() or not (path / "config.json").exists()


def _run_build(
    model: str | os.PathLike[str],
    name: str | None,
    args: Any,
    kwargs: Any,
    input: File,
    threads: int,
    check_weights: bool,
) -> RunResult:
    given = args is not None or kwargs is not None
    with load(model, threads, check_weights=check_weights) as network:
        if isinstance(network, TaskNetwork) and not (given or input is not None or name):
            raise nothing_given(network)  # Answers to made-up inputs would pass for answers to the user's.
        named = [entry for entry in network.entries if entry != manifest.UNNAMED_ENTRY]
        entry = network.entries[manifest.chosen_entry(os.fspath(model), named, name)]
        if input is not None:
            source, kwargs = os.fspath(input), read_inputs(input, entry.keywords, [port.name for port in entry.inputs])
        elif given:
            source = "arguments"
        else:
            source, kwargs = "made-up inputs", _made_up(entry)
        inputs = entry.bind(*((args,) if hasattr(args, "shape") else args or ()), **(kwargs or {}))
        start = time.perf_counter()
        arrays = entry.run(inputs)
        milliseconds = (time.perf_counter() - start) * 1e3
        value = entry.structure(arrays)
    arrays |= {port.name: np.asarray(inputs[port.name]) for port in entry.inputs if port.mutated}
    return RunResult(
        model=os.fspath(model), inputs=source, milliseconds=milliseconds, outputs=(), value=value, arrays=arrays
    )


def run(
    model: "Model",
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    input: File = None,
    output: File = None,
    threads: int = 0,
    handlers: str | Iterable[str] | None = None,
    static_kernels: bool = True,
    shapes: "Shapes" = None,
    dynamic: "Dynamic" = None,
    entry: str | None = None,
    delegates: File = None,
    imports: Sequence[str] = (),
    profile: bool = False,
    trace: File = None,
    check_weights: bool = True,
    verify: bool = True,
) -> RunResult:
    """Run a model or a build folder once: on arguments, on the arrays in the file `input`, or on examples.

    `entry` names one of several. The other options from `handlers` on apply to a model.
    `trace` names a file for the profile, which Perfetto opens. `check_weights` is as for `load`, and `verify` as
    for `compile`.
    """
    if (args is not None or kwargs is not None) and input is not None:
        raise InputError("inputs were given both as arguments and as a file; give one of the two")
    if isinstance(model, str | os.PathLike) and _is_build(model):
        for_models = shapes, dynamic, delegates, imports, profile, trace, not static_kernels, not verify
        if handlers is not None or any(for_models):
            raise InputError(
                f"{model} is a build folder, which takes only --entry, --input, --output, --threads and "
                "--no-check-weights; give the model"
            )
        result = _run_build(model, entry, args, kwargs, input, threads, check_weights)
    else:
        from opcarve.api import compile, run_model
        from opcarve.operators.catalog.extensions import load_extensions

        load_extensions(imports, ())
        chosen, options = compile.ordered_handlers(handlers), compile.make_options(static_kernels, threads)
        captured, options = compile.with_delegates(model, args, kwargs, shapes, dynamic, entry, options, delegates)
        source = "arguments" if args is not None or kwargs is not None else "its example inputs"
        result = run_model.run_model(captured, chosen, options, input, source, profile, trace, verify=verify)
    if output is not None:
        write_outputs(output, result.arrays)
    summaries = tuple(
        OutputSummary(name, array.dtype.name, array.shape, tuple(_shown(each) for each in array.flat[:6].tolist()))
        for name, array in result.arrays.items()
    )
    return dataclasses.replace(result, outputs=summaries)


def _shown(element: Any) -> Any:
    """JSON has no complex numbers."""
    return str(element) if isinstance(element, complex) else element
