"""Every form of MODEL, to one captured model."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from opcarve.capture.eager.model import EagerModel, named_leaves
from opcarve.capture.export.tracing import (
    ExportError,
    FixedAxisError,
    export,
    quiet_torch,
    require_eager_takes,
    spread_ranges,
    with_sizes,
)
from opcarve.capture.graph.calls import Call, calls_of
from opcarve.capture.graph.overlap import overlapping_state_problem
from opcarve.capture.sizes import Dynamic, Ranges, Shapes, parse_dynamic, parse_shapes, sizes_for_entry
from opcarve.capture.sources import huggingface
from opcarve.capture.sources.archive import open_archive
from opcarve.capture.sources.devices import modules_on_cpu, on_cpu, program_on_cpu
from opcarve.capture.sources.factory import Graph, as_entries, call_factory
from opcarve.common.files import user_path
from opcarve.common.records.manifest import chosen_entry
from opcarve.common.torch_private.archives import load_pt2, loading_on_cpu
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.onnx_flag import in_onnx_export
from opcarve.common.torch_private.quantisation import decomposed_operators
from opcarve.errors import InputError, cause_of

log = logging.getLogger(__name__)

Model = str | os.PathLike[str] | torch.nn.Module | ExportedProgram | Mapping[str, Any]
"""A mapping has entries by name, each `(module, args)`, `(module, args, kwargs)` or an ExportedProgram."""


@dataclass(frozen=True, eq=False)
class Captured:
    label: str
    """The model as the user named it."""
    program: ExportedProgram
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: torch.nn.Module | None = None
    """The module that was exported, where there is one."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    """Inputs that a caller may leave out, with the value that then fills them."""
    ranges: Ranges = field(default_factory=dict)
    """What `--dynamic` asked for. A program's own ranges are in its `range_constraints`."""
    linked: Sequence[str] = ()
    """Inputs whose dynamic axes are one and the same, such as tokens and their mask."""
    problem: str | None = None
    """Why running the program would give wrong results. Its operators can still be listed."""
    narrowed: str | None = None
    """Set if the program holds at only one length of a dynamic axis: the refusal for those who cannot export again."""

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        return calls_of(self.program)

    @cached_property
    def eager(self) -> torch.nn.Module:
        """The reference: the user's own module where there is one, so that a fault of export shows too."""
        return self.module if self.module is not None else self.program.module(check_guards=False)

    @cached_property
    def positional_names(self) -> list[str]:
        signature = self.program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or []
        return [names[place] if place < len(names) else f"input_{place}" for place in range(len(self.args))]

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """Every leaf of the example inputs by name, in the graph's order."""
        return named_leaves(self.positional_names, self.args, self.kwargs)


@dataclass(frozen=True, eq=False)
class ResolvedModel:
    """A model before it is captured: one graph, or entries by name."""

    label: str
    graphs: Graph | dict[str, Graph]
    saved: bool = False
    """It was read from a file."""
    needs_examples: bool = False

    @property
    def entries(self) -> list[str]:
        return list(self.graphs) if isinstance(self.graphs, dict) else []


def _load_archive(path: Path) -> Graph | dict[str, Graph]:
    archive = open_archive(path)
    archive.check_members()
    names = archive.programs
    try:
        with quiet_torch(), loading_on_cpu(), path.open("rb") as stream:
            # A transformers output type is known to the loader only once its module has been imported.
            text = b"".join(map(archive.read_graph, names))
            for module in set(re.findall(rb'"(transformers(?:\.\w+)+)\.\w+Output\w*\\"', text)):
                with suppress(ImportError):
                    import_module(module.decode())
            if b"quantized_decomposed" in text:
                decomposed_operators()
            if archive.has_old_layout:
                return torch.export.load(stream)
            programs = load_pt2(stream).exported_programs
            return {name: programs[name] for name in names} if len(names) > 1 else programs[names[0]]
    except Exception as error:
        remedy = "import the code that defines its custom operators in a factory, or export it again with this torch"
        raise InputError(f"torch cannot load {path}: {cause_of(error.__cause__ or error)}; {remedy}") from error


def _resolve(text: str, shapes: Mapping[str, tuple[int, ...]]) -> ResolvedModel:
    path = user_path(text)
    where, colon, name = text.rpartition(":")
    if text == "demo":
        return ResolvedModel(text, call_factory("opcarve.capture.sources.demo", "model"))
    if text.startswith("hf:"):
        return ResolvedModel(text, huggingface.load_source(text.removeprefix("hf:"), shapes))
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
        if not (path / "config.json").is_file():
            raise InputError(f"{text} is a folder with no config.json; give a Hugging Face folder or a .pt2 file")
        return ResolvedModel(text, huggingface.load_source(str(path), shapes))
    if text.endswith(".py"):
        raise InputError(f"{text} needs the name of a factory; write {text}:FUNCTION")
    if colon and where and name.isidentifier() and not os.path.lexists(path):
        return ResolvedModel(text, call_factory(where, name))
    if not path.suffix and not os.path.lexists(path):
        raise InputError(f"{text} does not exist; give a .pt2 file, file.py:factory, hf:ID or demo")
    return ResolvedModel(text, _load_archive(path), saved=True)


def _own_examples(program: ExportedProgram) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """A program's saved examples, or seeded ones of its input types where it has none."""
    if program.example_inputs is not None:
        return program.example_inputs[0], program.example_inputs[1]
    generator = torch.Generator().manual_seed(0)
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    leaves: list[Any] = []
    for spec in program.graph_signature.input_specs:
        if spec.kind is not InputKind.USER_INPUT:
            continue
        value = values[spec.arg.name]
        if isinstance(spec.arg, ConstantArgument):
            leaves.append(spec.arg.value)
        elif isinstance(value, torch.Tensor):
            shape = [size if isinstance(size, int) else size.node.hint or 2 for size in value.shape]
            noise = torch.randn(shape, generator=generator)
            leaves.append((noise if value.is_floating_point() else noise > 0).to(value.dtype))
        else:
            leaves.append(value.node.hint or 2)
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return args, kwargs


def _given_examples(program: ExportedProgram, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword examples in the program's order, once they are known to have the program's structure."""
    keywords = _own_examples(program)[1]
    ordered = {key: kwargs[key] for key in keywords if key in kwargs} | dict(kwargs)
    if pytree.tree_structure((args, ordered)) != program.call_spec.in_spec:
        raise InputError("the example inputs do not match the program's; give the same arguments, or none")
    return ordered


def resolve_model(model: Model, sizes: Mapping[str, tuple[int, ...]]) -> ResolvedModel:
    """On the CPU, wherever the user has it."""
    found = _find(model, sizes)
    graphs = found.graphs if isinstance(found.graphs, dict) else {"": found.graphs}
    modules = iter(modules_on_cpu([each.module for each in graphs.values() if isinstance(each, EagerModel)]))
    moved: dict[str, Graph] = {
        name: replace(each, module=next(modules), args=on_cpu(each.args), kwargs=on_cpu(each.kwargs))
        if isinstance(each, EagerModel)
        else program_on_cpu(each)
        for name, each in graphs.items()
    }
    return replace(found, graphs=moved if found.entries else moved[""])


def _find(model: Model, sizes: Mapping[str, tuple[int, ...]]) -> ResolvedModel:
    if isinstance(model, str | os.PathLike):
        return _resolve(os.fspath(model), sizes)
    if isinstance(model, ExportedProgram):
        return ResolvedModel("ExportedProgram", model)
    if isinstance(model, torch.nn.Module):
        return ResolvedModel(type(model).__name__, EagerModel(model, (), {}), needs_examples=True)
    if isinstance(model, Mapping):
        return ResolvedModel("the model", as_entries(model))
    kinds = "a module, an ExportedProgram, a dict of entries or a MODEL string"
    raise InputError(f"a {type(model).__name__} is not a model; give {kinds}")


def capture_found(
    model: ResolvedModel,
    args: Sequence[Any] | torch.Tensor | None,
    kwargs: Mapping[str, Any] | None,
    sizes: Mapping[str, tuple[int, ...]],
    ranges: Ranges,
    entry: str | None,
    *,
    may_specialise: bool = False,
) -> Captured:
    """Capture one graph of a model, which `entry` names if there are several. With `may_specialise` it may be `narrowed`."""
    label, entry = model.label, chosen_entry(model.label, model.entries, entry)
    found = model.graphs[entry] if isinstance(model.graphs, dict) else model.graphs
    if model.entries:
        sizes, ranges = sizes_for_entry(entry, model.entries, sizes, ranges, bare=True)
    if len(model.entries) > 1:
        label = f"{label} ({entry})"
    given = args is not None or kwargs is not None
    args, kwargs = on_cpu((args, kwargs))
    positional = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    if model.needs_examples and not given:
        raise InputError("a module needs example inputs; give them as a tuple after the module")
    if given and isinstance(found, EagerModel):
        found = EagerModel(found.module, positional, dict(kwargs or {}))

    if isinstance(found, ExportedProgram):
        if sizes or ranges:
            raise InputError(f"{label} is already exported, so --shape and --dynamic cannot apply; export it again")
        if given:
            args, kwargs = positional, _given_examples(found, positional, kwargs or {})
        else:
            args, kwargs = _own_examples(found)
        return Captured(label, found, tuple(args), dict(kwargs), problem=overlapping_state_problem(found))
    if isinstance(found.module, torch.jit.ScriptModule):
        raise ExportError(
            f"{label} is a TorchScript module, which torch.export cannot trace; "
            "give the nn.Module that torch.jit.script or torch.jit.trace was called on"
        )
    ranges = spread_ranges(found, ranges)
    source = with_sizes(found, sizes, ranges)
    log.info("exporting")
    narrowed = None
    try:
        ((program, problem),) = export([(source, ranges)])
    except FixedAxisError as error:
        if not may_specialise:
            raise
        narrowed = str(error)
        ((program, problem),) = export([(source, ranges)], may_specialise=True)
    except ExportError:
        require_eager_takes(source)
        raise
    return Captured(
        label,
        program,
        source.args,
        source.kwargs,
        module=source.module,
        defaults=source.defaults,
        ranges=ranges,
        linked=source.linked,
        problem=problem or huggingface.random_result(program, source.untrained),
        narrowed=narrowed,
    )


def capture(
    model: Model | Captured,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
) -> Captured:
    """Capture a module with example inputs, an ExportedProgram or a MODEL string. A capture stays as it is.

    Of a model with several entries, `entry` names the one to take.
    """
    if isinstance(model, Captured):
        return model
    sizes, ranges = parse_shapes(shapes), parse_dynamic(dynamic)
    captured = capture_found(resolve_model(model, sizes), args, kwargs, sizes, ranges, entry)
    if captured.problem:
        raise InputError(captured.problem)
    return captured


def as_onnx_exports(captured: Captured) -> Captured:
    """The model as the ONNX exporter captures it. That is `captured` itself, unless its code asks who is exporting."""
    if captured.module is None:
        return captured
    with in_onnx_export():
        ((program, problem),) = export([(EagerModel(captured.module, captured.args, captured.kwargs), captured.ranges)])
    if problem:
        raise InputError(problem)
    same = program.graph_module.print_readable(False) == captured.program.graph_module.print_readable(False)
    return captured if same else replace(captured, program=program)
