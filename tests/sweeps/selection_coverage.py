"""Hold each list against the real runtime: its vendor's parser must keep every operator that is then seen to run."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch
from executorch.runtime import Runtime
from models import MODELS
from onnxruntime.tools.reduced_build_config_parser import parse_config
from torch._C._profiler import _ExperimentalConfig
from torchgen.selective_build.selector import SelectiveBuilder

import opcarve
from opcarve.capture.pipeline import capture
from opcarve.operators.vendors.executorch import programs
from opcarve.operators.vendors.onnx import exporters

UNTRACED_BATCHES = (3, 20)


def fresh_inputs(model, batch):
    """Return new values, and for tokens another length and rows padded to different lengths."""

    def renew(name, example):
        if example.is_floating_point():
            return torch.randn(batch, *example.shape[1:])
        length = example.shape[1] // 2 + 1
        if name == "attention_mask":
            return (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).to(example.dtype)
        return torch.randint(int(example.max()) + 1, (batch, length))

    args = [renew("", example) for example in model.args]
    return args, {name: renew(name, example) for name, example in model.kwargs.items()}


def against_pytorch(model, path):
    """Profile eager at batch sizes that were not traced. As the other two, return the listed, used and absent names."""
    selector, used = SelectiveBuilder.from_yaml_path(path), set()
    for batch in UNTRACED_BATCHES:
        args, kwargs = fresh_inputs(model, batch)
        overloads = _ExperimentalConfig(capture_overload_names=True)
        with torch.no_grad(), torch.profiler.profile(experimental_config=overloads) as profile:
            model.eager(*args, **kwargs)
        used |= {
            f"{event.name}.{event.overload_name}".removesuffix(".") for event in profile.events() if "::" in event.name
        }
    return set(selector.operators), used, {name for name in used if not selector.is_operator_selected(name)}


def against_executorch(model, path):
    """Load and run the program. The runtime resolves all its operators as it loads, so those are what it uses."""
    selector, lowered = SelectiveBuilder.from_yaml_path(path), programs.lower(model.program)
    program = Runtime.get().load_program(lowered.buffer)
    programs.run(program.load_method("forward"), list(model.inputs.values()))
    plan = lowered.executorch_program.execution_plan[0]
    used = {f"{op.name}.{op.overload}".removesuffix(".") for op in plan.operators}
    kept = {name for name in selector.operators if selector.et_get_selected_kernels(name, ["default"])}
    return set(selector.operators), used, used - kept


def against_onnxruntime(model, path):
    """Profile a real run, which names each kernel. The graph that the session saved adds the domains."""
    import onnx as standard

    required, _ = parse_config(str(path), enable_type_reduction=True)
    listed = {
        (domain, version, op)
        for domain, by_version in required.items()
        for version, ops in by_version.items()
        for op in ops
    }
    exporters.export(model.program, path.with_name("model.onnx"))
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path.with_name("profile"))
    options.optimized_model_filepath, options.log_severity_level = str(path.with_name("optimised.onnx")), 3
    session = onnxruntime.InferenceSession(path.with_name("model.onnx"), options, ["CPUExecutionProvider"])
    session.run(
        None,
        {spec.name: model.inputs[name].numpy() for spec, name in zip(session.get_inputs(), model.inputs, strict=True)},
    )
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = {event["args"]["op_name"] for event in events if event["cat"] == "Node"}
    optimised = standard.load(options.optimized_model_filepath)
    opsets = {opset.domain: opset.version for opset in optimised.opset_import}
    since = {}
    for schema in onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        if schema.since_version <= opsets.get(schema.domain, 0):
            since[schema.domain, schema.name] = max(schema.since_version, since.get((schema.domain, schema.name), 0))
    used = {(node.domain or "ai.onnx", since[node.domain, node.op_type], node.op_type) for node in optimised.graph.node}
    listed_names = {f"{domain};{version};{op}" for domain, version, op in listed}
    used_names = {f"{domain};{version};{op}" for domain, version, op in used}
    return listed_names, used_names, (used_names - listed_names) | (ran - {op for _, _, op in listed})


RUNTIMES = {"pytorch": against_pytorch, "executorch": against_executorch, "onnxruntime": against_onnxruntime}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "resnet50"], metavar="MODEL")
    parser.add_argument("--for", dest="runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    options = parser.parse_args()
    failed = False
    torch.manual_seed(0)
    print("| Model | Runtime | Listed | Read back | Seen in use | Not listed |\n|---|---|--:|--:|--:|---|")
    for name in options.models:
        source, shapes = MODELS[name]
        model = capture(source, shapes=shapes)
        for runtime in options.runtimes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "list")
                selection = opcarve.select(source, runtime=runtime, shapes=shapes, out=path)
                intended = {operator.name for operator in selection.operators}
                parsed, used, absent = RUNTIMES[runtime](model, path)
            failed |= bool(absent) or parsed != intended or not used
            row = name, runtime, len(intended), len(parsed & intended), len(used), ", ".join(sorted(absent)) or "none"
            print(f"| {' | '.join(map(str, row))} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
