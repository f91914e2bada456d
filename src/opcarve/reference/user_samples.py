"""`--samples`: the user's own inputs, in any of their forms, as samples that fit the model."""

import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opcarve.capture.eager.model import named_leaves
from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.model import Captured
from opcarve.capture.sources.devices import on_cpu
from opcarve.common.compare import as_array
from opcarve.common.files import user_path
from opcarve.common.records.manifest import UNNAMED_ENTRY, qualified_name
from opcarve.errors import InputError
from opcarve.reference import media
from opcarve.reference.raw_samples import (
    ARRAY_SUFFIXES,
    array_files,
    files_at,
    files_by_folder,
    label_items,
    list_items,
)
from opcarve.reference.samples import Inputs, Sample, round_robin
from opcarve.runtime.arrays import readable
from opcarve.runtime.npz import read_arrays

Source = str | os.PathLike[str] | Iterable[Any]
"""A path, or a list of tuples of arguments, dicts of inputs by name, tensors, strings or Paths."""
Samples = Source | Mapping[str, Source]
"""For a build with several entries, a source for each."""

_Raw = tuple[str, Mapping[str, Any]]
"""A sample's label, and its inputs by name as they were given."""


def _variable_inputs(captured: Captured) -> dict[str, Any]:
    """The traced value of each input that export did not fix."""
    traced = zip(captured.inputs, (node.meta.get("val") for node in user_inputs(captured.program)), strict=True)
    return {name: value for name, value in traced if isinstance(value, torch.Tensor | torch.SymInt)}


def _of_entry(entry: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(qualified_name(entry, "")): value for name, value in inputs.items()}


def _from_item(label: str, item: Any, captured: Captured) -> _Raw:
    if isinstance(item, Mapping):
        return label, named_leaves((), (), dict(item))
    args = item if isinstance(item, tuple | list) else (item,)
    # An example given by keyword, as a Hugging Face model's are, may be given by position in the examples' order.
    names = [*captured.positional_names, *captured.kwargs]
    if len(args) > len(names):
        raise InputError(f"{label} has {len(args)} arguments, and the model takes {len(names)}: {', '.join(names)}")
    return label, named_leaves(names, args, {})


def _named_inputs(source: Any, entry: str, captured: Captured) -> list[_Raw]:
    """Return each sample's inputs by name. Of files of several kinds, only the arrays are taken."""
    items = list_items(source)
    if files := array_files(items):
        names = list(_variable_inputs(captured))
        return [(f"the sample {file}", _of_entry(entry, read_arrays(file, names))) for file in files]
    samples = label_items(items)
    if all(isinstance(item, Path) for item in items) or all(isinstance(item, str) for item in items):
        return media.preprocess(samples, captured)
    return [_from_item(label, item, captured) for label, item in samples.items()]


def _tensor(name: str, value: Any, traced: torch.Tensor) -> torch.Tensor:
    """Cast as the built model casts its inputs. The dynamic axes are checked later, against the build's ranges."""
    array = readable(name, on_cpu(value), as_array(torch.empty(0, dtype=traced.dtype)).dtype)
    wanted = [size if isinstance(size, int) else "any" for size in traced.shape]
    if array.ndim != len(wanted) or any(size not in ("any", n) for size, n in zip(wanted, array.shape, strict=True)):
        shapes = f"{list(array.shape)}, not [{', '.join(map(str, wanted))}]"
        raise InputError(f"the input {name} has shape {shapes}; resize it, or build with --shape or --dynamic")
    return torch.from_numpy(array.copy()).to(traced.dtype)


def _refuse_misspellings(given: Mapping[str, Any], captured: Captured) -> None:
    """An unknown array may be meant for an input that was left out, if it has a like name or a mask's shape."""
    left_out = [name for name in captured.inputs if name not in given]
    defaulted = [name for name in left_out if name in captured.defaults]
    for name in (name for name in given if name not in captured.inputs):
        meant = get_close_matches(name, left_out, n=1)
        if not meant and defaulted and np.shape(given[name]) == np.shape(given[captured.linked[0]]):
            meant = defaulted
        if meant:
            raise InputError(
                f"the model has no input {name}, and the sample lacks {' and '.join(meant)}; rename it, or remove it"
            )


def _fitted(given: Mapping[str, Any], captured: Captured) -> Inputs:
    """Every input of the model. Arrays that it does not take are ignored."""
    variable, inputs = _variable_inputs(captured), dict(captured.inputs)
    if missing := [name for name in variable if name not in given and name not in captured.defaults]:
        held = f"holds {', '.join(given)}" if given else "is empty"
        raise InputError(f"the input {missing[0]} is missing, and the sample {held}; give {', '.join(variable)}")
    _refuse_misspellings(given, captured)
    for name, example in captured.inputs.items():
        if name not in given:
            continue
        if torch.is_tensor(example):
            inputs[name] = _tensor(name, given[name], variable[name])
        elif name in variable and np.ndim(given[name]) == 0:
            inputs[name] = int(readable(name, given[name], np.dtype(np.int64)))
        elif np.ndim(given[name]) or given[name] != example:
            raise InputError(f"the input {name} was {example!r} in the examples; give that, or change the examples")
    for name in variable.keys() - given.keys():
        inputs[name] = torch.full_like(inputs[captured.linked[0]], captured.defaults[name], dtype=inputs[name].dtype)
    return inputs


def _sample(entry: str, raw: _Raw, captured: Captured) -> Sample:
    label, given = raw
    try:
        return Sample(entry=entry, inputs=_fitted(given, captured), origin="user", label=label)
    except InputError as error:
        raise InputError(f"{label}: {error}") from error


def _for_entry(source: Any, entry: str, captured: Captured) -> list[Sample]:
    return [_sample(entry, raw, captured) for raw in _named_inputs(source, entry, captured)]


def _unnamed(what: object, entries: Iterable[str]) -> InputError:
    return InputError(
        f"it is not clear which entry takes {what}; name arrays ENTRY.INPUT, give a folder with a folder for each "
        f"entry, or in Python a dict by entry. The entries are {', '.join(entries)}"
    )


def _by_array_names(path: Path, entries: Mapping[str, Captured]) -> list[Sample]:
    """Each file holds a sample for every entry that its arrays name, as `decode.token` does."""
    samples = []
    for file in files_at(path):
        arrays = read_arrays(file, ()) if file.suffix.lower() in ARRAY_SUFFIXES else {}
        own = {entry: {key: arrays[key] for key in arrays if key.startswith(f"{entry}.")} for entry in entries}
        if not any(own.values()):
            raise _unnamed(file, entries)
        if strays := [key for key in arrays if "." in key and not any(key in inputs for inputs in own.values())]:
            raise _unnamed(f"{strays[0]} in {file}", entries)
        named = {entry: _of_entry(entry, inputs) for entry, inputs in own.items() if inputs}
        samples += [_sample(entry, (f"the sample {file}", inputs), entries[entry]) for entry, inputs in named.items()]
    return samples


def _outside(root: Path, folders: Iterable[Path]) -> list[Path]:
    """The samples under `root` that are in none of these folders, as those of a misspelt entry are."""
    taken = set(folders)
    return [file for files in files_by_folder(root) for file in files if taken.isdisjoint(file.parents)]


def load_samples(source: Samples, entries: Mapping[str, Captured]) -> list[Sample]:
    """The samples in the order in which they are to run. Raises InputError, naming the sample, if one does not fit."""
    if isinstance(source, str | os.PathLike):
        path = user_path(source)
        if folders := {entry: path / entry for entry in entries if entry != UNNAMED_ENTRY and (path / entry).is_dir()}:
            if strays := _outside(path, folders.values()):
                raise _unnamed(strays[0], entries)
            source = folders
        elif len(entries) > 1:
            return _by_array_names(path, entries)
    if isinstance(source, Mapping) and UNNAMED_ENTRY not in entries:
        if not source or source.keys() - entries.keys():
            raise _unnamed(f"the samples under {list(source.keys() - entries.keys())}", entries)
        return round_robin(_for_entry(source[entry], entry, entries[entry]) for entry in entries if entry in source)
    if len(entries) > 1:
        raise _unnamed("a plain list of samples", entries)
    ((entry, captured),) = entries.items()
    return _for_entry(source, entry, captured)
