"""This module loads `hf:ID` or a Hugging Face folder with transformers, and refuses what would load wrongly.

A `location` is the ID or the folder as the user named it, for messages. A `folder` is where its files are.
"""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.graph.signature import user_outputs, weights
from opcarve.capture.sizes import InputShapes
from opcarve.capture.sources import hub
from opcarve.capture.sources.huggingface_examples import TEXT_INPUTS, example_inputs
from opcarve.common import extras
from opcarve.errors import InputError, cause_of, listed

log = logging.getLogger(__name__)

_INPUT_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}
_MAX_LISTED_WEIGHTS = 12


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


def weights_folder(location: str) -> str:
    """Return the folder that holds a model's weights, downloading them if the location is an ID."""
    if os.path.isdir(location):  # noqa: PTH112 - Path.is_dir raises on a long name.
        return location
    hub.commit_of(location)  # This stays outside the quiet block, since it warns when it falls back on the cache.
    with quiet_transformers():
        return str(hub.download(location))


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


def quantisation_of(config: Any) -> Any:
    """Return the quantisation settings of a model or of its decoder, or None."""
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )


def unknown_quantisation(config: Any) -> str | None:
    """Return the name of a method that transformers would pass over, taking the stored integers for the weights."""
    from transformers.quantizers import AutoHfQuantizer

    stated = quantisation_of(config)
    if not isinstance(stated, dict):
        return None
    with suppress(ValueError), quiet_transformers():  # It raises where no method is named.
        if AutoHfQuantizer.supports_quant_method(stated):
            return None
    return str(stated.get("quant_method") or "unnamed")


def has_unapplied_adapter(folder: str | Path) -> bool:
    """Return whether there is a PEFT adapter, which transformers passes over in silence unless peft is installed."""
    return Path(folder, hub.ADAPTER_CONFIG).is_file() and find_spec("peft") is None


def require_config(location: str, folder: str | Path) -> None:
    """Refuse a folder that has no config.json."""
    if Path(folder, "config.json").is_file():
        return
    if Path(folder, hub.ADAPTER_CONFIG).is_file():
        raise InputError(
            f"{location} is an adapter without its base model; merge the two with peft's merge_and_unload, "
            "and give the folder that save_pretrained then writes"
        )
    raise InputError(
        f"{location} has no config.json, so it is no model of transformers; give a folder written by "
        "save_pretrained, or load it in a factory and give that as file.py:factory"
    )


@contextmanager
def _loading(location: str, is_quantised: bool = False) -> Iterator[None]:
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
    with _loading(location):
        remote = _remote_classes(folder)
        # Models that transformers has since taken in still name their own copy of its classes.
        if not all(hasattr(transformers, name.rpartition(".")[2]) for name in remote):
            raise _remote_code_error(location, remote)
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


@dataclass(frozen=True)
class Loaded:
    """This record holds a loaded model, and how its checkpoint differs from it."""

    model: Any
    missing: list[str]
    """The names of the model's weights that the checkpoint lacks."""
    unexpected: list[str]
    """The names of the checkpoint's weights for which the model has no place."""


def load_model(location: str, folder: str, loader: str | None = None) -> Loaded:
    """Load a model in float32. `loader` names another class than the one that it was saved from."""
    import transformers

    config = load_config(location, folder)
    with _loading(location, is_quantised=bool(quantisation_of(config))):
        remote = _remote_classes(folder)
        known = [name for name in config.architectures or () if hasattr(transformers, name)]
        model_class = getattr(transformers, loader or next(iter(known), "AutoModel"))
        model, report = model_class.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    missing, unexpected = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    misshapen = sorted(name for name, *_ in report["mismatched_keys"])
    if remote and (missing or unexpected or misshapen):
        raise _remote_code_error(location, remote)
    if misshapen:
        raise InputError(
            f"{location} has other shapes for {listed(misshapen)} than its config.json gives; correct that"
        )
    if remote:
        log.warning("taking the %s of transformers, not the model's own %s", type(model).__name__, listed(remote))
    if unexpected:
        log.warning(
            "%s has no place for these weights, which are left out: %s",
            type(model).__name__,
            listed(unexpected, _MAX_LISTED_WEIGHTS),
        )
    return Loaded(model, missing, unexpected)


def _for_inference(model: Any, location: str) -> Any:
    """Return the part of a model that runs in one pass, with its KV cache switched off."""
    config = model.config
    if config.is_encoder_decoder and (model.can_generate() or model.base_model is model):
        log.info("%s is an encoder-decoder; taking its encoder (a factory can give the rest)", location)
        model = model.get_encoder()
    model.config.use_cache = False
    model.config.get_text_config().use_cache = False
    return model.eval()


def _require_faithful_load(location: str, folder: str) -> None:
    """Refuse a checkpoint that transformers would silently load as another model."""
    if method := unknown_quantisation(load_config(location, folder)):
        raise InputError(
            f"{location} is quantised by the method {method!r}, which transformers does not know, so its integers "
            "would be taken for the weights; give the unquantised model, with --precision int8 or int4"
        )
    if has_unapplied_adapter(folder):
        raise InputError(
            f"{location} has an adapter, which transformers applies only with peft; run pip install peft, "
            f"or remove {hub.ADAPTER_CONFIG} for the base model"
        )


def load_with_examples(location: str, shapes: InputShapes) -> EagerModel:
    """Load a model for capture, with example inputs of the usual sizes or those in `shapes`."""
    extras.require("hf", "a Hugging Face model")
    log.info("loading %s", location)
    folder = weights_folder(location)
    _require_faithful_load(location, folder)
    loaded = load_model(location, folder)
    if loaded.missing:
        log.warning(
            "the checkpoint lacks these weights, which are random: %s", listed(loaded.missing, _MAX_LISTED_WEIGHTS)
        )
    untrained = {name: weight for name, weight in loaded.model.named_parameters() if name in loaded.missing}
    model = _for_inference(loaded.model, location)
    inputs = example_inputs(model, folder, shapes)
    linked = [name for name in TEXT_INPUTS if name in inputs]
    defaults = {name: value for name, value in _INPUT_DEFAULTS.items() if name in inputs}
    return EagerModel(model, (), inputs, defaults, linked, untrained)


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
