"""Runs single calls on an accelerator, in an interpreter of its own, since a failed kernel can spoil the process."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import map_arg

from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.fingerprint import call_signature
from opcarve.capture.graph.calls import Call
from opcarve.capture.graph.recording import is_uninitialised, record_values
from opcarve.capture.model import Captured
from opcarve.common.compare import compare
from opcarve.common.records.verdicts import Status, Verdict
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.worker import Worker, WorkerError
from opcarve.operators.vendors.reasons import tidy

_TOLERANCE = 3e-2
"""A GPU may multiply float32 in TF32, which has the precision of float16."""


def run_call(op: str, pickled_arguments: bytes, device: str) -> bool:
    """Return whether the call gives on the device what it gives on the CPU. Raise what the device raises."""
    args, kwargs = pickle.loads(pickled_arguments)
    name, _, overload = op.removeprefix("aten::").partition(".")
    function = getattr(getattr(torch.ops.aten, name), overload or "default")

    def to_device(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device(device)
        return value.to(device) if isinstance(value, torch.Tensor) else value

    with torch.no_grad():
        device_args, device_kwargs = pytree.tree_map(to_device, clone_tensors((args, kwargs)))
        results = pytree.tree_leaves(function(*device_args, **device_kwargs))
        expected = pytree.tree_leaves(function(*args, **kwargs))
    # Copying back waits for the kernel, and so meets its error.
    pairs = [
        (result.cpu(), on_cpu) for result, on_cpu in zip(results, expected, strict=True) if torch.is_tensor(result)
    ]
    return all(compare(result, on_cpu, rtol=_TOLERANCE, atol=_TOLERANCE).problem is None for result, on_cpu in pairs)


def _verdict(worker: Worker, call: Call, arguments: Any, device: str, timeout: float) -> Verdict:
    try:
        # The connection's own pickler would offer a tensor's memory by a handle, which only a fork can take.
        agrees = worker.call(f"{__name__}:run_call", call.op, pickle.dumps(arguments), device, timeout=timeout)
    except WorkerError as error:
        worker.close()
        status: Status = "unknown" if error.kind == "timeout" else "unsupported"
        return Verdict(status, "executed", tidy(str(error)), stage="run")
    if agrees or is_uninitialised(call.node):
        return Verdict("supported", "executed")
    return Verdict("supported", "converted", "it runs, and differs from the CPU, as random calls and ties may")


def try_calls(model: Captured, device: str, timeout: float) -> Iterator[tuple[Call, Verdict]]:
    """Yield a verdict on each ATen call, on the values that the examples give it. Of like calls, the first is run."""
    recording = record_values(model.program, list(model.inputs.values()))
    verdicts: dict[str, Verdict] = {}
    with Worker() as worker:
        for call in model.calls:
            if call.node not in recording or not call.op.startswith("aten::") or call.op.startswith("aten::_assert"):
                continue
            signature = call_signature(call.node, recording, set())
            if signature not in verdicts:
                arguments = map_arg((call.node.args, call.node.kwargs), recording[call.node].__getitem__)
                verdicts[signature] = _verdict(worker, call, clone_tensors(arguments), device, timeout)
            yield call, verdicts[signature]
