"""What a program needs of an ExecuTorch runtime, read by ExecuTorch's own tools."""

import dataclasses
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import reduce
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import yaml
from executorch.codegen.tools import gen_oplist, selective_build
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type, scalar_type_enum

from opcarve.capture.graph.calls import op_name
from opcarve.capture.model import Captured
from opcarve.capture.sites import site_of
from opcarve.common.records.select import Need, Requirements
from opcarve.common.records.verdicts import Site
from opcarve.common.torch_private.schemas import all_schemas
from opcarve.errors import OpcarveError
from opcarve.operators.vendors.executorch import programs
from opcarve.operators.vendors.reasons import reason_for

_TENSOR_TAGS = set(gen_oplist.KernelType)
# The tags of Int, Bool and Double in the program's schema, with a value of each.
_SCALAR_TAGS = {2: (torch.int64, 1), 3: (torch.bool, True), 4: (torch.float64, 1.0)}
_ATEN_PRIMITIVES = ("aten::sym_size.int", "aten::sym_numel", "aten::_local_scalar_dense")


def is_primitive(name: str) -> bool:
    """A runtime has every primitive unless its build selects among them too."""
    return name.startswith("executorch_prim::") or name in _ATEN_PRIMITIVES


def _hidden_dtypes(arguments: Sequence[Any], schema: torch.FunctionSchema | None) -> set[int]:
    """Dtypes that a kernel switches on and none of its tensors has: its scalars', and the one it computes in."""
    tensors = [get_scalar_type(ScalarType(each.dtype)) for each in arguments if each.kernel_type in _TENSOR_TAGS]
    parameters = list(zip(schema.arguments if schema else (), arguments, strict=False))
    scalars = [
        _SCALAR_TAGS[value.kernel_type]
        for parameter, value in parameters
        if "number" in str(parameter.type) and value.kernel_type in _SCALAR_TAGS
    ]
    found = {dtype for dtype, _ in scalars}
    if tensors:
        try:
            common = reduce(torch.promote_types, tensors)
            found |= {common, *(torch.result_type(torch.empty(1, dtype=common), value) for _, value in scalars)}
        except RuntimeError:
            pass  # Quantized and 8-bit float types take no part in promotion.
    if found & {torch.float16, torch.bfloat16}:
        found.add(torch.float32)
    return {int(scalar_type_enum(dtype)) for dtype in found.difference(tensors)}


def read_program(path: Path, folder: Path) -> Requirements:
    """The needs of a `.pte` file. A damaged one can abort the process."""
    buffer = path.read_bytes()
    with redirect_stdout(StringIO()):
        gen_oplist.gen_oplist(folder / "vendor.yaml", model_file_path=str(path))
    listed = yaml.safe_load((folder / "vendor.yaml").read_text("utf-8"))
    calls = selective_build._get_io_metadata_for_program_operators(selective_build._get_program_from_buffer(buffer))
    schemas, kernels, needs, caveats = all_schemas(), programs.kernels(), [], []
    for name in listed["operators"]:
        keys = frozenset(listed["et_kernel_metadata"].get(name) or ["default"])
        if is_primitive(name):
            needs.append(Need(name, "the lowered program calls this primitive", types=keys, usual=False))
            continue
        needs.append(Need(name, "the lowered program calls it", types=keys))
        hidden = {dtype for arguments in calls.get(name, ()) for dtype in _hidden_dtypes(arguments, schemas.get(name))}
        if hidden:
            why = "a build that selects dtypes needs it for a scalar argument or a promoted operand"
            needs.append(Need(name, why, types=frozenset(f"v1/{dtype};" for dtype in hidden), usual=False))
        if name not in kernels:
            known = "a schema but no kernel" if name in schemas else "neither a schema nor a kernel"
            caveats.append(f"{name} has {known} in the installed ExecuTorch; the build must supply its kernel")
    return Requirements(tuple(needs), ("the lowered program",), tuple(caveats))


def _sites(graph_module: torch.fx.GraphModule) -> dict[str, dict[Site, None]]:
    sites: dict[str, dict[Site, None]] = {}
    for module in graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if node.op == "call_function" and node.meta.get("stack_trace"):
                modules = list(node.meta.get("nn_module_stack", {}).values())
                site = site_of(node.meta["stack_trace"], modules[-1][0] if modules else "")
                sites.setdefault(op_name(node.target), {})[site] = None
    return sites


def requirements(model: Captured, folder: Path) -> Requirements:
    try:
        lowered = programs.lower(model.program)
    except Exception as error:
        remedy = "`opcarve check -t executorch` names every gap"
        raise OpcarveError(f"ExecuTorch cannot lower {model.label}: {reason_for(error)}; {remedy}") from error
    (folder / "model.pte").write_bytes(lowered.buffer)
    found, sites = read_program(folder / "model.pte", folder), _sites(lowered.exported_program().graph_module)
    needs = [dataclasses.replace(need, sites=tuple(sites.get(need.name, ()))) for need in found.needs]
    return dataclasses.replace(found, needs=tuple(needs))
