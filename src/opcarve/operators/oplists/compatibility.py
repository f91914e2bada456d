"""Decides whether a runtime that is built from an operator list can run a model."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from opcarve.capture.model import Captured
from opcarve.common.records.check import WHOLE_MODEL
from opcarve.common.records.select import Need, Requirements
from opcarve.common.records.verdicts import Gap
from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments, pytree
from opcarve.errors import InputError, OpcarveError
from opcarve.operators.oplists import runtimes
from opcarve.operators.oplists.lists import OpList, Stamp
from opcarve.operators.oplists.shortfall import shortfall
from opcarve.operators.probe import Findings
from opcarve.operators.vendors.pytorch import selection as pytorch_selection
from opcarve.operators.vendors.pytorch.torchscript import NOT_TRACED

_SCALAR_TYPES = {
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.float16: "Half",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
    torch.bool: "Bool",
    torch.bfloat16: "BFloat16",
}
"""PyTorch's C++, and so `kernel_metadata`, has these names for the dtypes."""


def gaps_of(unmet: Iterable[tuple[Need, str]]) -> tuple[Gap, ...]:
    """Return one gap for each entry and problem, with the first reason for needing it and every line that does."""
    gaps: dict[tuple[str, str], Gap] = {}
    for need, problem in unmet:
        gap = gaps.get((need.name, problem)) or Gap(need.name, "load", f"{problem}; {need.why}", "declared", ())
        gaps[need.name, problem] = replace(gap, sites=tuple(dict.fromkeys(gap.sites + need.sites)))
    return tuple(gaps.values())


def _scalar_types(values: Any) -> set[str]:
    dtypes = {leaf.dtype for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)}
    return {_SCALAR_TYPES[dtype] for dtype in dtypes if dtype in _SCALAR_TYPES}


def _dropped_dtypes(model: Captured, global_types: frozenset[str]) -> list[tuple[Need, str]]:
    """Return the calls that compute in a dtype which a PyTorch list does not keep.

    PyTorch selects dtypes by tags inside its kernels, so only a dtype that no tag keeps is surely gone.
    """
    kept = {tagged.rpartition(": ")[2] for tagged in global_types}
    unmet = []
    for call in model.calls:
        op = call.node.target
        if not isinstance(op, OpOverload):
            continue
        if not all(aliased_arguments(op).values()):  # It aliases an argument without writing to it, so it is a view.
            continue
        result_types = _scalar_types(call.node.meta.get("val"))
        operand_types = _scalar_types([node.meta.get("val") for node in call.node.all_input_nodes])
        for dtype in sorted((result_types & operand_types) - kept):
            problem = f"kernel_metadata keeps no {dtype} kernel, and include_all_non_op_selectives is not true"
            unmet.append((Need(call.op, f"the model calls it on {dtype}", sites=(call.site,)), problem))
    return unmet


def _stamp_of(oplist: OpList) -> Stamp:
    """Return what the list was made for. One from elsewhere is for amd64 if it has an operator that only amd64 has."""
    has_amd64_operator = any(name.startswith("com.microsoft.nchwc;") for name in oplist.entries)
    return oplist.stamp or Stamp(oplist.runtime, "amd64" if has_amd64_operator else "arm")


def _needs(model: Captured, oplist: OpList) -> list[Need]:
    if oplist.runtime == "names":
        # A flat list names root operators, and leaves it to the build to add what their kernels call.
        traced_needs = [replace(need, usual=False) for need in pytorch_selection.usual_needs(model)]
        return [*pytorch_selection.graph_needs(model), *traced_needs]
    return list(runtimes.requirements(model, _stamp_of(oplist)).needs)


def _remarks_on_types(oplist: OpList) -> list[Gap]:
    """Say how far a list's limit on types could be checked."""
    if not oplist.global_types:
        return []
    if oplist.runtime == "pytorch":
        reason = "kernel_metadata was only searched for the model's dtypes; which tag a kernel uses is not known here"
    else:
        reason = "the globally allowed types were checked only for the operators whose types ONNX Runtime tracks"
    return [Gap("(types)", "load", reason, "declared", ())]


def _findings(needs: Iterable[Need], oplist: OpList) -> Findings:
    """Hold the list against the needs.

    A list that opcarve wrote must meet all of them. Any other must meet the usual ones, and the rest are remarks.
    """
    needs = sorted(needs, key=lambda need: not need.usual)
    unmet = []
    for need in needs:
        if problem := shortfall(oplist, need):
            unmet.append((need, problem))
    binding = {(need.name, problem) for need, problem in unmet if need.usual or oplist.stamp}
    gaps = [(need, problem) for need, problem in unmet if (need.name, problem) in binding]
    remarks = [(need, problem) for need, problem in unmet if (need.name, problem) not in binding]
    if oplist.runtime == "executorch":
        from opcarve.operators.vendors.executorch.programs import kernels

        # A custom operator's kernel comes with its author's build, but a list cannot conjure one for ATen.
        without_kernel = {need.name for need in needs if need.name.startswith("aten::")} - kernels()
        gaps += [(need, "ExecuTorch has no kernel for it") for need in needs if need.name in without_kernel]
    return Findings("declared", gaps_of(gaps), (*gaps_of(remarks), *_remarks_on_types(oplist)))


def find_gaps(model: Captured, oplist: OpList) -> Findings:
    """Find what the list lacks for a captured model."""
    try:
        needs = _needs(model, oplist)
    except InputError:
        raise
    except OpcarveError as error:
        return Findings("converted", (Gap(WHOLE_MODEL, "convert", str(error), "converted", ()),))
    findings = _findings(needs, oplist)
    if oplist.runtime == "pytorch" and oplist.global_types is not None:
        return replace(findings, gaps=findings.gaps + gaps_of(_dropped_dtypes(model, oplist.global_types)))
    return findings


def find_gaps_of_file(runtime: str, read: Callable[[Stamp], Requirements], oplist: OpList) -> Findings:
    """Find what the list lacks for a model in a runtime's own format, whose needs `read` gives for a stamp."""
    is_flat = oplist.runtime == "names" and runtime != "onnxruntime"
    if oplist.runtime != runtime and not is_flat:
        remedy = f"give a list that `opcarve select --for {runtime}` writes, or the PyTorch model"
        raise InputError(f"the model is a file for {runtime}, and the list is not; {remedy}")
    required = read(Stamp(runtime) if is_flat else _stamp_of(oplist))
    # A flat list leaves it to the build to add what its operators' kernels call.
    needs = [replace(need, usual=False) if is_flat and not need.root else need for need in required.needs]
    findings = _findings(needs, oplist)
    if not findings.gaps and not is_flat and any(caveat.startswith(NOT_TRACED) for caveat in required.caveats):
        cause = "the list has the model's own operators, but it takes inputs to find those that their kernels call"
        raise InputError(f"{cause}; give --shape NAME=SIZES for each input")
    caveats = [Gap(WHOLE_MODEL, "load", caveat, "declared", ()) for caveat in required.caveats]
    return replace(findings, remarks=(*findings.remarks, *caveats))
