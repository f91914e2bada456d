"""This module tells the forms of MODEL apart, and loads the one that it is given onto the CPU."""

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.graph.signature import state_of
from opcarve.capture.sizes import InputShapes
from opcarve.capture.sources import demo, hub, huggingface_capture
from opcarve.capture.sources.archive import open_archive
from opcarve.capture.sources.devices import modules_on_cpu, on_cpu, program_on_cpu
from opcarve.capture.sources.factory import ModelGraph, as_entries, call_factory
from opcarve.capture.sources.mapped_files import mappable_members
from opcarve.capture.sources.model_size import SizeCheck
from opcarve.common.paths import user_path
from opcarve.common.torch_private.archives import load_pt2, loading_on_cpu, mapping_parameters
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.common.torch_private.quantisation import decomposed_operators
from opcarve.errors import InputError, cause_of

_TRANSFORMERS_OUTPUT = re.compile(rb'"(transformers(?:\.\w+)+)\.\w+Output\w*\\"')
"""This matches an output class of transformers in a graph's JSON. Its group is the class's module."""


@dataclass(frozen=True, eq=False)
class ResolvedModel:
    """A resolved model is loaded and not yet exported. It holds one graph, or entries by name."""

    label: str
    graphs: ModelGraph | dict[str, ModelGraph]
    is_saved: bool = False
    """Whether it was read from a `.pt2` file."""
    needs_examples: bool = False
    """Whether it is a bare module, whose example inputs the caller must give."""

    @property
    def entries(self) -> list[str]:
        """Return the names of the entries. A model that was given as one graph has none."""
        return list(self.graphs) if isinstance(self.graphs, dict) else []


def resolve_model(
    model: object, shapes: InputShapes, *, mapped: bool = False, check_size: SizeCheck | None = None
) -> ResolvedModel:
    """Load a model, copying it to the CPU if it is elsewhere. `shapes` sizes a Hugging Face model's examples."""
    if isinstance(model, str | os.PathLike):
        resolved = _load_named(os.fspath(model), shapes, mapped, check_size)
    else:
        resolved = _given(model)
    if isinstance(resolved.graphs, dict):
        moved = _graphs_on_cpu(list(resolved.graphs.values()))
        return replace(resolved, graphs=dict(zip(resolved.graphs, moved, strict=True)))
    return replace(resolved, graphs=_graphs_on_cpu([resolved.graphs])[0])


def _graphs_on_cpu(graphs: list[ModelGraph]) -> list[ModelGraph]:
    # The modules are copied in one go, so that the copies share what the originals share.
    modules = iter(modules_on_cpu([graph.module for graph in graphs if isinstance(graph, EagerModel)]))
    moved: list[ModelGraph] = []
    for graph in graphs:
        if isinstance(graph, EagerModel):
            moved.append(replace(graph, module=next(modules), args=on_cpu(graph.args), kwargs=on_cpu(graph.kwargs)))
        else:
            moved.append(program_on_cpu(graph))
    return moved


def _given(model: object) -> ResolvedModel:
    if isinstance(model, ExportedProgram):
        return ResolvedModel("ExportedProgram", model)
    if isinstance(model, torch.nn.Module):
        return ResolvedModel(type(model).__name__, EagerModel(model, (), {}), needs_examples=True)
    if isinstance(model, Mapping):
        return ResolvedModel("the model", as_entries(model))
    kinds = "a module, an ExportedProgram, a dict of entries or a MODEL string"
    raise InputError(f"a {type(model).__name__} is not a model; give {kinds}")


def _load_named(text: str, shapes: InputShapes, mapped: bool, check_size: SizeCheck | None) -> ResolvedModel:
    """Load what a MODEL string names: `demo`, `hf:ID`, a folder, `file.py:factory` or a `.pt2` file."""
    path = user_path(text)
    load_pretrained = partial(huggingface_capture.load_with_examples, mapped=mapped, check_size=check_size)
    if text == "demo":
        return ResolvedModel(text, call_factory(demo.__name__, "model"))
    if text.startswith("hf:"):
        return ResolvedModel(text, load_pretrained(text.removeprefix("hf:"), shapes))
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
        if not hub.is_model_folder(path):
            raise InputError(f"{text} is a folder with no config.json; give a Hugging Face folder or a .pt2 file")
        return ResolvedModel(text, load_pretrained(str(path), shapes))
    if text.endswith(".py"):
        raise InputError(f"{text} needs the name of a factory; write {text}:FUNCTION")
    if not os.path.lexists(path):
        module, _, factory = text.rpartition(":")
        if module and factory.isidentifier():
            return ResolvedModel(text, call_factory(module, factory))
        if not path.suffix:
            raise InputError(f"{text} does not exist; give a .pt2 file, file.py:factory, hf:ID or demo")
    return ResolvedModel(text, _load_archive(path, mapped), is_saved=True)


def _import_what_graphs_name(graph_json: bytes) -> None:
    """Register the output types and operators that saved graphs use, which torch's loader cannot find by itself."""
    for module in set(_TRANSFORMERS_OUTPUT.findall(graph_json)):
        with suppress(ImportError):
            import_module(module.decode())
    if b"quantized_decomposed" in graph_json:
        decomposed_operators()


def _load_archive(path: Path, mapped: bool) -> ModelGraph | dict[str, ModelGraph]:
    archive = open_archive(path)
    archive.check_members()
    names = archive.programs
    try:
        with quiet_torch(), loading_on_cpu(), path.open("rb") as stream:
            _import_what_graphs_name(b"".join(map(archive.read_graph, names)))
            if archive.has_old_layout:
                return torch.export.load(stream)
            members = mappable_members(path) if mapped else {}
            with mapping_parameters(members) if members else nullcontext():
                programs = load_pt2(stream).exported_programs
            written = (weight for name in names for weight in state_of(programs[name]))
            if members and any(isinstance(weight, MappedTensor) for weight in written):
                stream.seek(0)  # What a program writes to must have an address, by which its aliases are found.
                programs = load_pt2(stream).exported_programs
            return {name: programs[name] for name in names} if len(names) > 1 else programs[names[0]]
    except Exception as error:
        remedy = "import the code that defines its custom operators in a factory, or export it again with this torch"
        raise InputError(f"torch cannot load {path}: {cause_of(error.__cause__ or error)}; {remedy}") from error
