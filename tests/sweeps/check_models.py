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
STAGES = ("convert", "load", "run", "wrong")


def by_hand(name: str) -> dict[str, str]:
    """Return the first stage that fails on each target, or "ok". Only loading and the tolerance are opcarve's."""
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

    def compared(outputs) -> str:
        return "wrong" if any(compare(*pair).problem for pair in zip(outputs, expected, strict=True)) else "ok"

    stages = dict.fromkeys(TARGETS, "convert")
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.onnx.export(program, (), f"{folder}/model.onnx", opset_version=20, verbose=False)
            stages["onnx:20"], stages["onnxruntime:20"] = "ok", "load"
            session = onnxruntime.InferenceSession(f"{folder}/model.onnx", providers=["CPUExecutionProvider"])
            stages["onnxruntime:20"] = "run"
            feeds = {spec.name: value.numpy() for spec, value in zip(session.get_inputs(), inputs, strict=True)}
            stages["onnxruntime:20"] = compared(session.run(None, feeds))
        except Exception as error:
            print(f"{name}: {error!r:.200}", file=sys.stderr)
    try:
        buffer = to_edge(program).to_executorch().buffer
        stages["executorch"] = "load"
        method = Runtime.get().load_program(buffer).load_method("forward")
        stages["executorch"] = "run"
        stages["executorch"] = compared(method.execute(inputs))
    except Exception as error:
        print(f"{name}: {error!r:.200}", file=sys.stderr)
    return stages


def first_failing_stage(target_result) -> str:
    if target_result.ok is None:
        return "unknown"
    if target_result.ok:
        return "ok"
    return min((gap.stage for gap in target_result.gaps), key=STAGES.index)


def main(names: list[str]) -> int:
    disagreements = 0
    for name in names or MODELS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            real = pool.apply(by_hand, (name,))
        result = opcarve.check(MODELS[name][0], shapes=MODELS[name][1], targets=TARGETS, cache=False)
        for target, target_result in result.targets.items():
            verdict = first_failing_stage(target_result)
            disagreements += verdict != real[target]
            print(f"{name:12} {target:15} by hand {real[target]:8} check {verdict:8}", flush=True)
            for gap in target_result.gaps:
                print(f"    {gap.op}  {gap.stage}: {gap.reason}", flush=True)
    print(f"{disagreements} disagreements")
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
