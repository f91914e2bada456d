"""Hold `check` against exporting and running each model by hand: make verdicts [MODELS="NAME..."]."""

import logging
import multiprocessing
import sys
import tempfile
import warnings

import torch
from models import MODELS

import opcarve
from opcarve.capture.pipeline import capture
from opcarve.common.compare import compare

TARGETS = ("onnx:20", "onnxruntime:20", "executorch")


def by_hand(name: str) -> dict[str, str]:
    """The first stage that fails on each target, or "ok". Only the model's loading and the tolerance are opcarve's."""
    import onnxruntime
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    model = capture(MODELS[name][0], shapes=MODELS[name][1])
    program = torch.export.export(model.module, model.args, model.kwargs)
    inputs = list(model.inputs.values())
    with torch.no_grad():
        result = model.eager(*model.args, **model.kwargs)
    expected = [result] if isinstance(result, torch.Tensor) else list(result.values())

    def judged(outputs) -> str:
        return "wrong" if any(compare(*pair).problem for pair in zip(outputs, expected, strict=True)) else "ok"

    found = dict.fromkeys(TARGETS, "convert")
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.onnx.export(program, (), f"{folder}/model.onnx", opset_version=20, verbose=False)
            found["onnx:20"], found["onnxruntime:20"] = "ok", "load"
            session = onnxruntime.InferenceSession(f"{folder}/model.onnx", providers=["CPUExecutionProvider"])
            found["onnxruntime:20"] = "run"
            feeds = {slot.name: value.numpy() for slot, value in zip(session.get_inputs(), inputs, strict=True)}
            found["onnxruntime:20"] = judged(session.run(None, feeds))
        except Exception as error:
            print(f"{name}: {error!r:.200}", file=sys.stderr)
    try:
        buffer = to_edge(program).to_executorch().buffer
        found["executorch"] = "load"
        method = Runtime.get().load_program(buffer).load_method("forward")
        found["executorch"] = "run"
        found["executorch"] = judged(method.execute(inputs))
    except Exception as error:
        print(f"{name}: {error!r:.200}", file=sys.stderr)
    return found


def main(names: list[str]) -> int:
    disagreements = 0
    for name in names or MODELS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            real = pool.apply(by_hand, (name,))
        result = opcarve.check(MODELS[name][0], shapes=MODELS[name][1], targets=TARGETS, cache=False)
        for target, found in result.targets.items():
            stages = [stage for stage in ("convert", "load", "run", "wrong") if stage in {g.stage for g in found.gaps}]
            verdict = "ok" if found.ok else "unknown" if found.ok is None else stages[0]
            disagreements += verdict != real[target]
            print(f"{name:12} {target:15} by hand {real[target]:8} check {verdict:8}", flush=True)
            for gap in found.gaps:
                print(f"    {gap.op}  {gap.stage}: {gap.reason}", flush=True)
    print(f"{disagreements} disagreements")
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
