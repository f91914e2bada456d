"""`run`: execute a build."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opcarve.errors import InputError
from opcarve.records.run import OutputSummary, RunResult
from opcarve.runtime import Network, load
from opcarve.runtime.npz import read_inputs, write_outputs


def _made_up(network: Network) -> dict[str, Any]:
    """Seeded noise for floats, and ones for the rest, which serve as tokens, masks and divisors alike."""
    generator = np.random.default_rng(0)
    shapes = {port: network.shape_of(port) for port in network.inputs if port.default is None}
    return {
        port.name: np.asarray(generator.standard_normal(shape) if "float" in port.dtype else np.ones(shape), port.dtype)
        for port, shape in shapes.items()
    }


def run(
    model: str | os.PathLike[str],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    input: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    threads: int = 0,
) -> RunResult:
    """Run a build folder once, on arguments, on the arrays in the file `input`, or on made-up inputs."""
    given = args is not None or kwargs is not None
    if given and input is not None:
        raise InputError("inputs were given both as arguments and as a file; give one of the two")
    with load(model, threads) as network:
        if input is not None:
            source, kwargs = os.fspath(input), read_inputs(input, [port.name for port in network.inputs])
        elif given:
            source = "arguments"
        else:
            source, kwargs = "made-up inputs", _made_up(network)
        inputs = network.bind(*((args,) if hasattr(args, "shape") else args or ()), **(kwargs or {}))
        start = time.perf_counter()
        arrays = network.run(inputs)
        milliseconds = (time.perf_counter() - start) * 1e3
        value = network.structure(arrays)
    arrays |= {port.name: np.asarray(inputs[port.name]) for port in network.inputs if port.mutated}
    if output is not None:
        write_outputs(output, arrays)
    summaries = tuple(
        OutputSummary(name, array.dtype.name, array.shape, tuple(array.flat[:6].tolist()))
        for name, array in arrays.items()
    )
    return RunResult(os.fspath(model), source, milliseconds, summaries, value, arrays)
