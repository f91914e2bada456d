"""This module holds `run`, which runs a build, or a model through ordered handlers. Only a model needs torch."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from opcarve.api.corpus.formats import holds_arrays
from opcarve.api.run_task import nothing_given
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.capture.sources.hub import is_model_folder
from opcarve.common.paths import user_path
from opcarve.common.records import manifest
from opcarve.common.records.run import OutputSummary, RunResult
from opcarve.errors import InputError
from opcarve.runtime import Entry, load
from opcarve.runtime.npz import read_inputs, write_outputs
from opcarve.runtime.tasks.base import TaskNetwork

if TYPE_CHECKING:
    from opcarve.capture.model import Model

File = str | os.PathLike[str] | None

_ELEMENTS_SHOWN = 6


def is_build(model: str | os.PathLike[str]) -> bool:
    """Return whether this is any folder but a Hugging Face model's, so that a damaged build is reported as one."""
    path = user_path(model)
    if os.fspath(model) == "demo" or not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a long name.
        return False
    return (path / manifest.FILE).exists() or not is_model_folder(path)


def _synthetic_inputs(entry: Entry) -> dict[str, Any]:
    """Return seeded noise for floats, and ones for other dtypes, which serve as tokens, masks and divisors alike."""
    generator = np.random.default_rng(0)
    inputs = {}
    for spec in entry.inputs:
        if spec.default is None:
            shape = entry.shape_of(spec)
            values = generator.standard_normal(shape) if "float" in spec.dtype else np.ones(shape)
            inputs[spec.name] = np.asarray(values, spec.dtype)
    return inputs


def _entry_inputs(entry: Entry, request: ModelRequest, input_file: File) -> tuple[str, Mapping[str, Any]]:
    """Return where the inputs come from, in words, and the inputs by name."""
    if input_file is not None:
        arrays = read_inputs(input_file, entry.keywords, [spec.name for spec in entry.inputs])
        return os.fspath(input_file), entry.bind(**arrays)
    if not request.has_examples:
        return "synthetic inputs", entry.bind(**_synthetic_inputs(entry))
    is_single_array = hasattr(request.args, "shape")
    args = (request.args,) if is_single_array else request.args or ()
    return "arguments", entry.bind(*args, **(request.kwargs or {}))


def _run_build(folder: str, request: ModelRequest, input_file: File, threads: int, check_weights: bool) -> RunResult:
    with load(folder, threads, check_weights=check_weights) as network:
        if isinstance(network, TaskNetwork) and not (request.has_examples or input_file is not None or request.entry):
            raise nothing_given(network)  # Answers to synthetic inputs would pass for answers to the user's.
        is_for_task = isinstance(network, TaskNetwork) and not request.entry
        if is_for_task and input_file is not None and not holds_arrays(user_path(input_file)):
            raise InputError(f"{input_file} holds no arrays; to run the task over a corpus, call opcarve.run_corpus")
        entry_names = [name for name in network.entries if name != manifest.UNNAMED_ENTRY]
        entry = network.entries[manifest.chosen_entry(folder, entry_names, request.entry)]
        origin, inputs = _entry_inputs(entry, request, input_file)
        start = time.perf_counter()
        arrays = entry.run(inputs)
        milliseconds = 1000 * (time.perf_counter() - start)
        value = entry.structure(arrays)
    arrays |= {spec.name: np.asarray(inputs[spec.name]) for spec in entry.inputs if spec.mutated}
    return RunResult(model=folder, inputs=origin, milliseconds=milliseconds, outputs=(), value=value, arrays=arrays)


def _summary(name: str, array: Any) -> OutputSummary:
    elements = array.flat[:_ELEMENTS_SHOWN].tolist()
    if np.iscomplexobj(array):  # JSON has no complex numbers.
        elements = map(str, elements)
    return OutputSummary(name, array.dtype.name, array.shape, tuple(elements))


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
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
    delegates: File = None,
    imports: Sequence[str] = (),
    profile: bool = False,
    trace: File = None,
    check_weights: bool = True,
    verify: bool = True,
) -> RunResult:
    """Run a build's folder, or a model through ordered handlers, once.

    The inputs are `args` and `kwargs`, or the arrays in the `.npz` file `input`. Without either, a model runs on its
    examples, and a build on synthetic inputs. `entry` names one of several entries, and `threads` is the size of the
    thread pool, or with 0 one thread for each core. For a build, `check_weights` is as for `load`.

    The other options apply to a model alone. `shapes` and `dynamic` are as `help(opcarve)` describes, and `handlers`,
    `static_kernels`, `delegates` and `verify` are as for `compile`. `imports` names modules or `.py` files to import
    first. `profile` times a further run by partition, kernel and source line, and `trace` names a file in which that
    run is saved for Perfetto.

    The result's `value` is what the model returned. Its `arrays` are the same by name, with any input that the model
    wrote to, and `output` names an `.npz` file in which to save them.
    """
    request = ModelRequest(model, args, kwargs, shapes, dynamic, entry)
    if request.has_examples and input is not None:
        raise InputError("inputs were given both as arguments and as a file; give one of the two")
    if isinstance(model, str | os.PathLike) and is_build(model):
        model_options = shapes, dynamic, delegates, imports, profile, trace, not static_kernels, not verify
        if handlers is not None or any(model_options):
            raise InputError(
                f"{model} is a build folder, which takes only --entry, --input, --output, --threads and "
                "--no-check-weights; give the model"
            )
        result = _run_build(os.fspath(model), request, input, threads, check_weights)
    else:
        from opcarve.api.compile import capture_with_delegates, make_options, ordered_handlers
        from opcarve.api.run_model import run_model
        from opcarve.operators.catalog.extensions import load_extensions

        load_extensions(imports, ())
        chosen_handlers = ordered_handlers(handlers)
        captured, options = capture_with_delegates(request, make_options(static_kernels, threads), delegates)
        result = run_model(captured, chosen_handlers, options, input, profile=profile, trace=trace, verify=verify)
        if request.has_examples:  # The arguments have become the captured graph's examples.
            result = replace(result, inputs="arguments")
    if output is not None:
        write_outputs(output, result.arrays)
    return replace(result, outputs=tuple(_summary(name, array) for name, array in result.arrays.items()))
