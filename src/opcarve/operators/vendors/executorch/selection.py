"""Finds what a program needs of an ExecuTorch runtime, with ExecuTorch's own tools."""

import dataclasses
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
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
_SCALAR_TAGS = {2: (torch.int64, 1), 3: (torch.bool, True), 4: (torch.float64, 1.0)}
"""These are the tags of Int, Bool and Double in the program's schema, each with its dtype and a value of it."""
_ATEN_PRIMITIVES = ("aten::sym_size.int", "aten::sym_numel", "aten::_local_scalar_dense")


def is_primitive(name: str) -> bool:
    """Return whether the operator is a primitive. A runtime has them all, unless its build selects among them too."""
    return name.startswith("executorch_prim::") or name in _ATEN_PRIMITIVES


def _hidden_dtypes(arguments: Sequence[Any], schema: torch.FunctionSchema | None) -> set[int]:
    """Return the dtypes that a kernel switches on and none of its tensors has: its scalars', and its working one."""
    tensors = [argument for argument in arguments if argument.kernel_type in _TENSOR_TAGS]
    tensor_dtypes = [get_scalar_type(ScalarType(tensor.dtype)) for tensor in tensors]
    parameters = schema.arguments if schema else []
    scalars = [
        _SCALAR_TAGS[argument.kernel_type]
        for parameter, argument in zip(parameters, arguments, strict=False)
        if "number" in str(parameter.type) and argument.kernel_type in _SCALAR_TAGS
    ]
    dtypes = {dtype for dtype, _ in scalars}
    if tensor_dtypes:
        with suppress(RuntimeError):  # Quantised and 8-bit float types take no part in promotion.
            promoted = reduce(torch.promote_types, tensor_dtypes)
            dtypes |= {promoted, *(torch.result_type(torch.empty(1, dtype=promoted), value) for _, value in scalars)}
    if dtypes & {torch.float16, torch.bfloat16}:  # Kernels compute these in float32.
        dtypes.add(torch.float32)
    return {int(scalar_type_enum(dtype)) for dtype in dtypes.difference(tensor_dtypes)}


def read_program(path: Path, folder: Path) -> Requirements:
    """Return the needs of a `.pte` file. A damaged one can abort the process."""
    buffer = path.read_bytes()
    with redirect_stdout(StringIO()):
        gen_oplist.gen_oplist(folder / "vendor.yaml", model_file_path=str(path))
    listed = yaml.safe_load((folder / "vendor.yaml").read_text("utf-8"))
    calls = selective_build._get_io_metadata_for_program_operators(selective_build._get_program_from_buffer(buffer))
    schemas = all_schemas()
    kernels = programs.kernels()
    needs, caveats = [], []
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
    """Return the distinct source lines of each operator in a lowered program and in its control flow."""
    sites: dict[str, dict[Site, None]] = {}
    graphs = [module.graph for module in graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    for graph in graphs:
        for node in graph.nodes:
            if node.op == "call_function" and node.meta.get("stack_trace"):
                module_paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                site = site_of(node.meta["stack_trace"], module_paths[-1] if module_paths else "")
                sites.setdefault(op_name(node.target), {})[site] = None
    return sites


def requirements(model: Captured, folder: Path) -> Requirements:
    """Lower a captured model into `folder`, and return its needs with their source lines."""
    try:
        lowered = programs.lower(model.program)
    except Exception as error:
        remedy = "`opcarve check -t executorch` names every gap"
        raise OpcarveError(f"ExecuTorch cannot lower {model.label}: {reason_for(error)}; {remedy}") from error
    (folder / "model.pte").write_bytes(lowered.buffer)
    required = read_program(folder / "model.pte", folder)
    sites = _sites(lowered.exported_program().graph_module)
    needs = [dataclasses.replace(need, sites=tuple(sites.get(need.name, ()))) for need in required.needs]
    return dataclasses.replace(required, needs=tuple(needs))
