"""This module turns `--samples`, in any of its forms, into samples that fit the entries of a model."""

import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opcarve.capture.eager.model import named_leaves
from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.model import Captured
from opcarve.capture.sources.devices import on_cpu
from opcarve.common.compare import as_array
from opcarve.common.paths import user_path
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

SampleSource = str | os.PathLike[str] | Iterable[Any]
"""A source is a path, or a list of tuples of arguments, dicts of inputs by name, tensors, strings or Paths."""
Samples = SampleSource | Mapping[str, SampleSource]
"""A build with several entries may take a source for every entry."""

_NamedInputs = tuple[str, Mapping[str, Any]]
"""This is a sample's label, and its inputs by name as the user gave them."""


def load_samples(source: Samples, entries: Mapping[str, Captured]) -> list[Sample]:
    """Return the samples in the order in which they are to run, or raise InputError naming one that does not fit."""
    if isinstance(source, str | os.PathLike):
        path = user_path(source)
        if folders := _entry_folders(path, entries):
            source = folders
        elif len(entries) > 1:
            return _by_array_names(path, entries)
    if isinstance(source, Mapping) and UNNAMED_ENTRY not in entries:
        unknown = source.keys() - entries.keys()
        if unknown or not source:
            raise _unclear_entry(f"the samples under {list(unknown)}", entries)
        return round_robin(_for_entry(source[entry], entry, entries[entry]) for entry in entries if entry in source)
    if len(entries) > 1:
        raise _unclear_entry("a plain list of samples", entries)
    ((entry, captured),) = entries.items()
    return _for_entry(source, entry, captured)


def _unclear_entry(what: object, entries: Iterable[str]) -> InputError:
    return InputError(
        f"it is not clear which entry takes {what}; name arrays ENTRY.INPUT, give a folder with a folder for each "
        f"entry, or in Python a dict by entry. The entries are {', '.join(entries)}"
    )


def _entry_folders(root: Path, entries: Mapping[str, Captured]) -> dict[str, Path]:
    """Return the folders under `root` that are named after entries. If there are any, no sample may lie outside."""
    folders = {entry: root / entry for entry in entries if entry != UNNAMED_ENTRY and (root / entry).is_dir()}
    if folders:
        for file in chain.from_iterable(files_by_folder(root)):
            if set(folders.values()).isdisjoint(file.parents):  # It may be in the folder of a misspelt entry.
                raise _unclear_entry(file, entries)
    return folders


def _by_array_names(path: Path, entries: Mapping[str, Captured]) -> list[Sample]:
    """Read files that hold a sample for every entry that their arrays name, as `decode.token` does."""
    samples = []
    for file in files_at(path):
        arrays = read_arrays(file, ()) if file.suffix.lower() in ARRAY_SUFFIXES else {}
        by_entry = {entry: {key: arrays[key] for key in arrays if key.startswith(f"{entry}.")} for entry in entries}
        if not any(by_entry.values()):
            raise _unclear_entry(file, entries)
        for key in arrays:
            if "." in key and not any(key in inputs for inputs in by_entry.values()):
                raise _unclear_entry(f"{key} in {file}", entries)
        for entry, inputs in by_entry.items():
            if inputs:
                samples.append(_sample(entry, f"the sample {file}", _unqualified(entry, inputs), entries[entry]))
    return samples


def _for_entry(source: Any, entry: str, captured: Captured) -> list[Sample]:
    return [_sample(entry, label, inputs, captured) for label, inputs in _named_inputs(source, entry, captured)]


def _unqualified(entry: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs without the entry's name in front of theirs."""
    return {name.removeprefix(qualified_name(entry, "")): value for name, value in inputs.items()}


def _named_inputs(source: Any, entry: str, captured: Captured) -> list[_NamedInputs]:
    """Return every sample's label and its inputs by name. Of files of several kinds, only the arrays are taken."""
    items = list_items(source)
    if files := array_files(items):
        names = list(_variable_inputs(captured))
        return [(f"the sample {file}", _unqualified(entry, read_arrays(file, names))) for file in files]
    samples = label_items(items)
    if all(isinstance(item, Path) for item in items) or all(isinstance(item, str) for item in items):
        return media.preprocess(samples, captured)
    return [(label, _named_arguments(label, item, captured)) for label, item in samples.items()]


def _named_arguments(label: str, item: Any, captured: Captured) -> dict[str, Any]:
    """Name the leaves of a list's item, which is a dict of inputs, a tuple of arguments, or one argument."""
    if isinstance(item, Mapping):
        return named_leaves((), (), dict(item))
    args = item if isinstance(item, tuple | list) else (item,)
    # An example given by keyword, as a Hugging Face model's are, may be given by position in the examples' order.
    names = [*captured.positional_names, *captured.kwargs]
    if len(args) > len(names):
        raise InputError(f"{label} has {len(args)} arguments, and the model takes {len(names)}: {', '.join(names)}")
    return named_leaves(names, args, {})


def _sample(entry: str, label: str, supplied: Mapping[str, Any], captured: Captured) -> Sample:
    try:
        return Sample(entry=entry, inputs=_fitted(supplied, captured), origin="user", label=label)
    except InputError as error:
        raise InputError(f"{label}: {error}") from error


def _variable_inputs(captured: Captured) -> dict[str, Any]:
    """Return the traced value of every input that export did not fix."""
    traced = zip(captured.inputs, (node.meta.get("val") for node in user_inputs(captured.program)), strict=True)
    return {name: value for name, value in traced if isinstance(value, torch.Tensor | torch.SymInt)}


def _fitted(supplied: Mapping[str, Any], captured: Captured) -> Inputs:
    """Return every input of the model, from the supplied values or its default. Other arrays are ignored."""
    variable = _variable_inputs(captured)
    if missing := [name for name in variable if name not in supplied and name not in captured.defaults]:
        contents = f"holds {', '.join(supplied)}" if supplied else "is empty"
        raise InputError(f"the input {missing[0]} is missing, and the sample {contents}; give {', '.join(variable)}")
    _refuse_misspellings(supplied, captured)
    inputs = dict(captured.inputs)
    for name, example in captured.inputs.items():
        if name not in supplied:
            continue
        value = supplied[name]
        if torch.is_tensor(example):
            inputs[name] = _as_tensor(name, value, variable[name])
        elif name in variable and np.ndim(value) == 0:
            inputs[name] = int(readable(name, value, np.dtype(np.int64)))
        elif np.ndim(value) or value != example:
            raise InputError(f"the input {name} was {example!r} in the examples; give that, or change the examples")
    for name in variable.keys() - supplied.keys():
        inputs[name] = torch.full_like(inputs[captured.linked[0]], captured.defaults[name], dtype=inputs[name].dtype)
    return inputs


def _refuse_misspellings(supplied: Mapping[str, Any], captured: Captured) -> None:
    """Refuse an unknown array that may be meant for an input that was left out, by its name or its mask's shape."""
    left_out = [name for name in captured.inputs if name not in supplied]
    defaulted = [name for name in left_out if name in captured.defaults]
    for name, value in supplied.items():
        if name in captured.inputs:
            continue
        meant = get_close_matches(name, left_out, n=1)
        if not meant and defaulted and np.shape(value) == np.shape(supplied[captured.linked[0]]):
            meant = defaulted
        if meant:
            raise InputError(
                f"the model has no input {name}, and the sample lacks {' and '.join(meant)}; rename it, or remove it"
            )


def _as_tensor(name: str, value: Any, traced: torch.Tensor) -> torch.Tensor:
    """Cast a value as a build casts its inputs. Dynamic axes are checked later, against the build's ranges."""
    array = readable(name, on_cpu(value), as_array(torch.empty(0, dtype=traced.dtype)).dtype)
    expected = [size if isinstance(size, int) else "any" for size in traced.shape]
    pairs = zip(expected, array.shape, strict=False)
    if array.ndim != len(expected) or any(size not in ("any", length) for size, length in pairs):
        shapes = f"{list(array.shape)}, not [{', '.join(map(str, expected))}]"
        raise InputError(f"the input {name} has shape {shapes}; resize it, or build with --shape or --dynamic")
    return torch.from_numpy(array.copy()).to(traced.dtype)
