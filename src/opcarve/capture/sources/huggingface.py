"""This module calls transformers' loaders, and refuses what they would load wrongly.

A `location` is the ID or the folder as the user named it, for messages. A `folder` is where its files are.
"""

import copy
import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram

from opcarve.capture.graph.signature import user_outputs, weights
from opcarve.capture.sources.weights.offload import DiskOffload
from opcarve.common.progress import tracked
from opcarve.errors import InputError, cause_of, listed

log = logging.getLogger(__name__)

MAX_LISTED_WEIGHTS = 12
_supplying = threading.RLock()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide the loader's bars and import noise, unless a person is watching a download or asked for logs."""
    import transformers

    hides_bars = transformers.logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    disabled_before = logging.root.manager.disable
    if hides_bars:
        transformers.logging.disable_progress_bar()
    if not log.isEnabledFor(logging.DEBUG):
        logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(disabled_before)
        if hides_bars:
            transformers.logging.enable_progress_bar()


def _remote_classes(folder: str) -> list[str]:
    """Return the classes, as `file.Class`, with which a model's own code would replace those of transformers."""
    import transformers

    settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    mapped = settings.get("auto_map") or {}
    return [name for key, name in mapped.items() if key.startswith("AutoModel")]


def _remote_code_error(location: str, classes: list[str]) -> InputError:
    return InputError(
        f"{location} is defined by code of its own ({listed(classes)}), which opcarve does not run; if you trust it, "
        "load it with trust_remote_code=True in a factory, and give that as file.py:factory"
    )


def require_config(location: str, folder: str | Path) -> None:
    """Refuse a folder that has no config.json."""
    if Path(folder, "config.json").is_file():
        return
    raise InputError(
        f"{location} has no config.json, so it is no model of transformers; give a folder written by "
        "save_pretrained, or load it in a factory and give that as file.py:factory"
    )


@contextmanager
def loading(location: str, is_quantised: bool = False) -> Iterator[None]:
    """Word a failure of transformers' loader. The files are local by then, so it is never the network's."""
    try:
        with quiet_transformers():
            yield
    except InputError:
        raise
    except Exception as error:
        remedy = "correct its files, or save it again with save_pretrained"
        if is_quantised:
            remedy = "install what its quantisation needs, or give the unquantised model with --precision int8 or int4"
        elif isinstance(error, ImportError):
            remedy = "install the package that it needs"
        raise InputError(f"cannot load the Hugging Face model {location}: {cause_of(error)}; {remedy}") from error


def load_config(location: str, folder: str) -> Any:
    """Load a model's configuration, and refuse a model that needs code of its own."""
    import transformers

    require_config(location, folder)
    with loading(location):
        remote = _remote_classes(folder)
        # Models that transformers has since taken in still name their own copy of its classes.
        if not all(hasattr(transformers, name.rpartition(".")[2]) for name in remote):
            raise _remote_code_error(location, remote)
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def saved_class_name(config: Any) -> str:
    """Return the class that the weights were saved from, or AutoModel if transformers has no such class."""
    import transformers

    with quiet_transformers():  # Looking for a class imports its module.
        return next((name for name in config.architectures or () if hasattr(transformers, name)), "AutoModel")


def skeleton_of(loader: str, config: Any) -> Any:
    """Return the model that transformers' class called `loader` makes of a config, on the meta device."""
    import transformers

    model_class, config = getattr(transformers, loader), copy.deepcopy(config)
    with torch.device("meta"), quiet_transformers():
        if issubclass(model_class, transformers.PreTrainedModel):
            is_text_part = model_class.config_class is type(config.get_text_config())
            return model_class(config.get_text_config() if is_text_part else config)
        return model_class.from_config(config, trust_remote_code=False)


@dataclass(frozen=True)
class Loaded:
    """This record holds a loaded model, and how its checkpoint differs from it."""

    model: Any
    missing: list[str]
    """The names of the model's weights that the checkpoint lacks."""
    unexpected: list[str]
    """The names of the checkpoint's weights for which the model has no place."""
    misshapen: list[str]
    """The names of the weights that have another shape in the checkpoint."""


def _from_pretrained(model_class: Any, folder: str | None, **options: Any) -> Loaded:
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    misshapen = sorted(name for name, *_ in report["mismatched_keys"])
    return Loaded(model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]), misshapen)


def load_folder(loader: str, folder: Path) -> Loaded:
    """Load a model in float32 as transformers' class called `loader` does, from the files alone."""
    import transformers

    return _from_pretrained(getattr(transformers, loader), str(folder))


def load_tensors(skeleton: Any, weights: Mapping[str, torch.Tensor], offload: DiskOffload | None = None) -> Loaded:
    """Make a model like `skeleton` from weights, which transformers renames and fuses as it does a file's."""
    tensors = {name: weights[name] for name in tracked("reading", weights, "weights")}
    with offload.converting() if offload else nullcontext():
        loaded = _from_pretrained(type(skeleton), None, config=skeleton.config, state_dict=tensors)
    if offload:
        offload.spill_weights(loaded.model)
    return loaded


@contextmanager
def supplying_weights(folder: Path, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Give these mapped weights to any library that loads the folder's model, in place of a copy of its files'.

    The library still chooses the model's class and its config, and transformers which weight goes where.
    """
    from transformers import PreTrainedModel

    def from_pretrained(model_class: Any, location: Any, *args: Any, **options: Any) -> Any:
        if location is None or options.get("subfolder") or os.path.realpath(location) != os.path.realpath(folder):
            return original(model_class, location, *args, **options)
        offload, tensors = DiskOffload(), dict(weights)
        options["config"] = options.get("config") or model_class.config_class.from_pretrained(location)
        with offload.converting():
            model = original(model_class, None, *args, state_dict=tensors, **options)
        offload.spill_weights(model)
        model.config.name_or_path = model.name_or_path = os.fspath(location)
        return model

    with _supplying:
        original = vars(PreTrainedModel)["from_pretrained"].__func__
        with patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
            yield


def check_loaded(location: str, folder: str, loaded: Loaded) -> None:
    """Refuse a model that is not the one that was saved in `folder`, and warn of the weights that it leaves out."""
    remote, model_class = _remote_classes(folder), type(loaded.model).__name__
    if remote and (loaded.missing or loaded.unexpected or loaded.misshapen):
        raise _remote_code_error(location, remote)
    if loaded.misshapen:
        raise InputError(
            f"{location} has other shapes for {listed(loaded.misshapen)} than its config.json gives; correct that"
        )
    if remote:
        log.warning("taking the %s of transformers, not the model's own %s", model_class, listed(remote))
    if loaded.unexpected:
        left_out = listed(loaded.unexpected, MAX_LISTED_WEIGHTS)
        log.warning("%s has no place for these weights, which are left out: %s", model_class, left_out)


def untrained_weights_problem(program: ExportedProgram, untrained: Mapping[str, torch.Tensor]) -> str | None:
    """Return why the model's first output would be random, or None. Many checkpoints lack a weight that it ignores."""
    if not untrained:
        return None
    needed = set(user_outputs(program)[:1])
    for node in reversed(program.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    needed_ids = {id(value) for node, value in weights(program).items() if node in needed}
    names = [name for name, weight in untrained.items() if id(weight) in needed_ids]
    if not names:
        return None
    return (
        f"the checkpoint lacks {listed(names)}, so the model's result would be random; "
        "name the class that it was saved from under `architectures` in config.json, or give a factory"
    )
