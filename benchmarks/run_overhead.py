"""What running through handlers costs over a build: one operator without a kernel in minilm, and a call of mlp."""

import statistics
import tempfile
import time

import torch
from models import MODELS

import opcarve
from opcarve.capture.pipeline import capture


@torch.library.custom_op("benchmark::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def medians(calls, rounds, repeats):
    """Seconds a call. They take turns, so that a drift of the machine reaches all alike."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                own.append(time.perf_counter() - start)
    return map(statistics.median, times)


def minilm(folder):
    model, shapes = MODELS["minilm"]
    captured = capture(model, shapes=shapes)
    opcarve.build(captured, out=folder)
    native = opcarve.load(folder)
    layers = next(each for each in captured.module.modules() if isinstance(each, torch.nn.ModuleList))
    layers[len(layers) // 2].register_forward_pre_hook(lambda _, args: (opaque(args[0]), *args[1:]))
    args, kwargs = captured.args, captured.kwargs
    mixed = opcarve.compile(captured.module, args, kwargs)
    pieces = [piece.handler for piece in mixed.plan.pieces]
    assert pieces == ["native", "aten", "native"], pieces
    expected = torch.from_numpy(native(*args, **kwargs)["last_hidden_state"])
    torch.testing.assert_close(mixed(*args, **kwargs)["last_hidden_state"], expected, rtol=1e-4, atol=1e-4)
    whole, split = medians([lambda: native(*args, **kwargs), lambda: mixed(*args, **kwargs)], 20, 15)
    print(f"minilm  build {whole * 1e3:.2f} ms  mixed {split * 1e3:.2f} ms  ratio {split / whole:.3f} (target 1.1)")


def mlp(folder):
    captured = capture(MODELS["mlp"][0])
    opcarve.build(captured, out=folder)
    loaded, compiled = opcarve.load(folder), opcarve.compile(captured)
    (x,) = captured.args
    array = x.numpy()
    plain, planned = (each * 1e6 for each in medians([lambda: loaded(array), lambda: compiled(x)], 20, 1000))
    print(f"mlp     load {plain:.1f} us  compile {planned:.1f} us  added {planned - plain:.1f} us (target 20)")


if __name__ == "__main__":
    for measure in (mlp, minilm):
        with tempfile.TemporaryDirectory() as place:
            measure(f"{place}/build")
