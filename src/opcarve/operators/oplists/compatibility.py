"""Can a runtime built from this list run this model?"""

import dataclasses
from collections.abc import Callable, Iterable

import torch

from opcarve.capture.model import Captured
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


def gaps_of(unmet: Iterable[tuple[Need, str]]) -> tuple[Gap, ...]:
    """One gap for each entry and problem, with the first reason that it is needed and every line that needs it."""
    gaps: dict[tuple[str, str], Gap] = {}
    for need, problem in unmet:
        gap = gaps.get((need.name, problem)) or Gap(need.name, "load", f"{problem}; {need.why}", "declared", ())
        gaps[need.name, problem] = dataclasses.replace(gap, sites=tuple(dict.fromkeys(gap.sites + need.sites)))
    return tuple(gaps.values())


def _dropped_dtypes(model: Captured, kept: frozenset[str]) -> list[tuple[Need, str]]:
    """PyTorch selects dtypes by tags inside its kernels, so only a dtype that no tag keeps is surely gone."""
    dtypes, unmet = {each.rpartition(": ")[2] for each in kept}, []
    for call in model.calls:
        target = call.node.target
        if not isinstance(target, OpOverload) or False in aliased_arguments(target).values():
            continue
        results, operands = (
            {_SCALAR_TYPES.get(each.dtype) for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)}
            for values in (call.node.meta.get("val"), [node.meta.get("val") for node in call.node.all_input_nodes])
        )
        for dtype in sorted(filter(None, results & operands - dtypes)):
            problem = f"kernel_metadata keeps no {dtype} kernel, and include_all_non_op_selectives is not true"
            unmet.append((Need(call.op, f"the model calls it on {dtype}", sites=(call.site,)), problem))
    return unmet


def stamp_of(oplist: OpList) -> Stamp:
    """What the list was made for. One from elsewhere is for amd64 if it has an operator that only amd64 has."""
    on_amd64 = any(name.startswith("com.microsoft.nchwc;") for name in oplist.entries)
    return oplist.stamp or Stamp(oplist.runtime, "amd64" if on_amd64 else "arm")


def _needs(model: Captured, oplist: OpList) -> list[Need]:
    if oplist.runtime == "names":
        # A flat list names root operators, and leaves it to the build to add what their kernels call.
        return [
            *pytorch_selection.own_needs(model),
            *(dataclasses.replace(n, usual=False) for n in pytorch_selection.usual_needs(model)),
        ]
    return list(runtimes.requirements(model, stamp_of(oplist)).needs)


def _unjudged_types(oplist: OpList) -> list[Gap]:
    if not oplist.global_types:
        return []
    if oplist.runtime == "pytorch":
        reason = "kernel_metadata was only searched for the model's dtypes; which tag a kernel uses is not known here"
    else:
        reason = "the globally allowed types were checked only for the operators whose types ONNX Runtime tracks"
    return [Gap("(types)", "load", reason, "declared", ())]


def judge(model: Captured, oplist: OpList) -> Findings:
    """A list of opcarve's own is held to all that `select` covers; any other, to the model's default run."""
    try:
        needs = _needs(model, oplist)
    except InputError:
        raise
    except OpcarveError as error:
        return Findings("converted", (Gap("(whole model)", "convert", str(error), "converted", ()),))
    found = judge_needs(needs, oplist)
    if oplist.runtime == "pytorch" and oplist.global_types is not None:
        return dataclasses.replace(found, gaps=found.gaps + gaps_of(_dropped_dtypes(model, oplist.global_types)))
    return found


def judge_needs(needs: Iterable[Need], oplist: OpList) -> Findings:
    needs = sorted(needs, key=lambda need: not need.usual)
    unmet = [(need, problem) for need in needs if (problem := shortfall(oplist, need))]
    binding = {(need.name, problem) for need, problem in unmet if need.usual or oplist.stamp}
    gaps = [(need, problem) for need, problem in unmet if (need.name, problem) in binding]
    remarks = [(need, problem) for need, problem in unmet if (need.name, problem) not in binding]
    if oplist.runtime == "executorch":
        from opcarve.operators.vendors.executorch.programs import kernels

        # A custom operator's kernel comes with its author's build, but a list cannot conjure one for ATen.
        unserved = {need.name for need in needs if need.name.startswith("aten::")} - kernels()
        gaps += [(need, "ExecuTorch has no kernel for it") for need in needs if need.name in unserved]
    return Findings("declared", gaps_of(gaps), (*gaps_of(remarks), *_unjudged_types(oplist)))


def judge_file(runtime: str, read: Callable[[Stamp], Requirements], oplist: OpList) -> Findings:
    """The findings for a model in a runtime's own format, whose needs `read` gives for a stamp."""
    is_flat = oplist.runtime == "names" and runtime != "onnxruntime"
    if oplist.runtime != runtime and not is_flat:
        remedy = f"give a list that `opcarve select --for {runtime}` writes, or the PyTorch model"
        raise InputError(f"the model is a file for {runtime}, and the list is not; {remedy}")
    required = read(Stamp(runtime) if is_flat else stamp_of(oplist))
    # A flat list leaves it to the build to add what its operators' kernels call.
    needs = [dataclasses.replace(need, usual=False) if is_flat and not need.root else need for need in required.needs]
    found = judge_needs(needs, oplist)
    if not found.gaps and not is_flat and any(caveat.startswith(NOT_TRACED) for caveat in required.caveats):
        cause = "the list has the model's own operators, but it takes inputs to find those that their kernels call"
        raise InputError(f"{cause}; give --shape NAME=SIZES for each input")
    caveats = [Gap("(whole model)", "load", caveat, "declared", ()) for caveat in required.caveats]
    return dataclasses.replace(found, remarks=(*found.remarks, *caveats))
