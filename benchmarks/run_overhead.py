"""This script measures what running through handlers costs, compared with running a build.

It does so for minilm with one operator that has no native kernel, and for a single call of the small mlp.
"""

import statistics
import tempfile
from functools import partial

import torch
from models import MODELS
from shared import seconds_of

import opcarve
from opcarve.capture.pipeline import capture


@torch.library.custom_op("benchmark::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def median_seconds(calls, rounds, repeats):
    """Return each call's median time. They take turns, so that any drift of the machine reaches all alike."""
    times = {call: [] for call in calls}
    for _ in range(rounds):
        for call in calls:
            times[call] += [seconds_of(call) for _ in range(repeats)]
    return [statistics.median(seconds) for seconds in times.values()]


def minilm(folder):
    """Compare the build with a model whose middle layer is preceded by an operator that only PyTorch can run."""
    model, shapes = MODELS["minilm"]
    captured = capture(model, shapes=shapes)
    args, kwargs = captured.args, captured.kwargs
    opcarve.build(captured, out=folder)
    run_build = partial(opcarve.load(folder), *args, **kwargs)

    layers = next(module for module in captured.module.modules() if isinstance(module, torch.nn.ModuleList))
    layers[len(layers) // 2].register_forward_pre_hook(lambda _, inputs: (opaque(inputs[0]), *inputs[1:]))
    mixed = opcarve.compile(captured.module, args, kwargs)
    handlers = [partition.handler for partition in mixed.plan.pieces]
    assert handlers == ["native", "aten", "native"], handlers
    run_mixed = partial(mixed, *args, **kwargs)
    expected = torch.from_numpy(run_build()["last_hidden_state"])
    torch.testing.assert_close(run_mixed()["last_hidden_state"], expected, rtol=1e-4, atol=1e-4)

    build_ms, mixed_ms = (1e3 * seconds for seconds in median_seconds([run_build, run_mixed], rounds=20, repeats=15))
    print(f"minilm  build {build_ms:.2f} ms  mixed {mixed_ms:.2f} ms  ratio {mixed_ms / build_ms:.3f} (target 1.1)")


def mlp(folder):
    """Compare a call through `compile` with one through `load`, on a model so small that the overhead shows."""
    model, _ = MODELS["mlp"]
    captured = capture(model)
    opcarve.build(captured, out=folder)
    (tensor,) = captured.args
    calls = [partial(opcarve.load(folder), tensor.numpy()), partial(opcarve.compile(captured), tensor)]
    load_us, compile_us = (1e6 * seconds for seconds in median_seconds(calls, rounds=20, repeats=1000))
    added_us = compile_us - load_us
    print(f"mlp     load {load_us:.1f} us  compile {compile_us:.1f} us  added {added_us:.1f} us (target 20)")


if __name__ == "__main__":
    for measure in (mlp, minilm):
        with tempfile.TemporaryDirectory() as scratch:
            measure(f"{scratch}/build")
