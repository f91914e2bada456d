"""`hf:ID` and Hugging Face folders: the architecture and example inputs, found from the model's own files."""

import inspect
import json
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
from opcarve.capture.sizes import require_rank
from opcarve.capture.sources import hub
from opcarve.common import extras
from opcarve.errors import InputError, cause_of, listed

log = logging.getLogger(__name__)

TOKENS = 64
AUDIO_SAMPLES = 16_000
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide the loader's bars and import noise, unless a person is watching a download or asked for logs."""
    import transformers

    bars = transformers.logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    level = logging.root.manager.disable
    if bars:
        transformers.logging.disable_progress_bar()
    if not log.isEnabledFor(logging.DEBUG):
        logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)
        if bars:
            transformers.logging.enable_progress_bar()


def weights_folder(location: str) -> str:
    if os.path.isdir(location):  # noqa: PTH112 - Path.is_dir raises on a long name.
        return location
    hub.commit_of(location)  # Not quietly: it warns when it falls back on the cache.
    with quiet_transformers():
        return str(hub.download(location))


def _remote_classes(folder: str) -> list[str]:
    """The classes, as `file.Class`, with which a model's own code would replace those of transformers."""
    import transformers

    mapped = transformers.PreTrainedConfig.get_config_dict(folder)[0].get("auto_map") or {}
    return [name for key, name in mapped.items() if key.startswith("AutoModel")]


def _remote_code_error(location: str, classes: list[str]) -> InputError:
    return InputError(
        f"{location} is defined by code of its own ({listed(classes)}), which opcarve does not run; if you trust it, "
        "load it with trust_remote_code=True in a factory, and give that as file.py:factory"
    )


def quantisation_of(config: Any) -> Any:
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )


def unknown_quantisation(config: Any) -> str | None:
    """The name of a method that transformers would pass over, taking the stored integers for the weights."""
    from transformers.quantizers import AutoHfQuantizer

    if not isinstance(stated := quantisation_of(config), dict):
        return None
    with suppress(ValueError), quiet_transformers():  # It raises where no method is named.
        if AutoHfQuantizer.supports_quant_method(stated):
            return None
    return str(stated.get("quant_method") or "unnamed")


def has_unapplied_adapter(folder: str | Path) -> bool:
    """Whether there is a PEFT adapter, which transformers passes over in silence unless peft is installed."""
    return Path(folder, hub.ADAPTER_CONFIG).is_file() and find_spec("peft") is None


def require_config(location: str, folder: str | Path) -> None:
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
    """The files are on this machine by now, so a failure is never the network's."""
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
    model: Any
    missing: list[str]
    """The names of the model's weights that the checkpoint lacks."""
    unexpected: list[str]
    """The names of the checkpoint's weights for which the model has no place."""


def load_model(location: str, folder: str, loader: str | None = None) -> Loaded:
    """The model in float32. `loader` names another class than the one that it was saved from."""
    import transformers

    config = load_config(location, folder)
    with _loading(location, is_quantised=bool(quantisation_of(config))):
        remote = _remote_classes(folder)
        known = [name for name in config.architectures or () if hasattr(transformers, name)]
        model, report = getattr(transformers, loader or next(iter(known), "AutoModel")).from_pretrained(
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
            "%s has no place for these weights, which are left out: %s", type(model).__name__, listed(unexpected, 12)
        )
    return Loaded(model, missing, unexpected)


def _for_inference(model: Any, location: str) -> Any:
    config = model.config
    if config.is_encoder_decoder and (model.can_generate() or model.base_model is model):
        log.info("%s is an encoder-decoder; taking its encoder (a factory can give the rest)", location)
        model = model.get_encoder()
    model.config.use_cache = False
    model.config.get_text_config().use_cache = False
    return model.eval()


def _image_shape(config: Any, location: str) -> tuple[int, ...]:
    from transformers.utils import cached_file

    size = getattr(config, "image_size", 224)
    with suppress(OSError, ValueError), quiet_transformers():
        processor = json.loads(Path(cached_file(location, "preprocessor_config.json")).read_bytes())
        stated = (processor.get("do_center_crop") and processor.get("crop_size")) or processor.get("size") or size
        if isinstance(stated, Mapping):
            stated = (stated["height"], stated["width"]) if "height" in stated else stated.get("shortest_edge", size)
        size = stated
    return 1, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size[-2:])


def _default_shapes(model: Any, location: str) -> dict[str, tuple[int, ...]]:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    both = {"input_ids", "pixel_values"} <= parameters.keys()
    shapes: dict[str, tuple[int, ...]] = {}
    if main == "input_ids" or both:
        text = config.get_text_config()
        tokens = 1, min(TOKENS, getattr(text, "max_position_embeddings", None) or TOKENS)
        shapes["input_ids"] = tokens
        if "attention_mask" in parameters:
            shapes["attention_mask"] = tokens
        if "token_type_ids" in parameters and getattr(text, "type_vocab_size", 0) > 1:
            shapes["token_type_ids"] = tokens
    if main == "pixel_values" or both:
        shapes["pixel_values"] = _image_shape(getattr(config, "vision_config", config), location)
    if main == "input_values":
        spectrogram = hasattr(config, "num_mel_bins")
        shapes[main] = (1, config.max_length, config.num_mel_bins) if spectrogram else (1, AUDIO_SAMPLES)
    if main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shapes[main] = 1, config.num_mel_bins, 2 * config.max_source_positions
    if not shapes:
        raise InputError(f"no example is known for {location}'s input {main!r}; give a factory as file.py:factory")
    return shapes


def _require_whole_weights(location: str, folder: str) -> None:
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


def load_with_examples(location: str, shapes: Mapping[str, tuple[int, ...]]) -> EagerModel:
    extras.require("hf", "a Hugging Face model")
    log.info("loading %s", location)
    folder = weights_folder(location)
    _require_whole_weights(location, folder)
    loaded = load_model(location, folder)
    if loaded.missing:
        log.warning("the checkpoint lacks these weights, which are random: %s", listed(loaded.missing, 12))
    untrained = {name: weight for name, weight in loaded.model.named_parameters() if name in loaded.missing}
    model = _for_inference(loaded.model, location)
    inputs = example_inputs(model, folder, shapes)
    linked = [name for name in _TEXT_INPUTS if name in inputs]
    defaults = {name: value for name, value in (("attention_mask", 1), ("token_type_ids", 0)) if name in inputs}
    return EagerModel(model, (), inputs, defaults, linked, untrained)


def example_inputs(model: Any, folder: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """Seeded inputs, of the usual sizes unless `shapes` gives others."""
    sizes = _default_shapes(model, folder)
    linked = [name for name in _TEXT_INPUTS if name in sizes]
    for name in sizes.keys() & shapes.keys():
        require_rank(name, shapes[name], sizes[name])
        sizes.update(dict.fromkeys(linked if name in linked else [name], shapes[name]))
    generator = torch.Generator().manual_seed(0)
    inputs = {}
    for name, shape in sizes.items():
        if name == "attention_mask":
            inputs[name] = torch.ones(shape, dtype=torch.int64)
        elif name in linked:
            count = model.config.get_text_config().vocab_size if name == "input_ids" else 2
            inputs[name] = torch.randint(count, shape, generator=generator)
        else:
            inputs[name] = torch.randn(shape, generator=generator)
    if "input_ids" in inputs and model.config.is_encoder_decoder and hasattr(model, "classification_head"):
        # Its head reads the last end token, of which each row needs as many as the others, at any length.
        tokens, end = inputs["input_ids"], model.config.eos_token_id
        tokens[tokens == end] = (end + 1) % model.config.vocab_size
        tokens[:, [0, -1]] = end
    return inputs


def untrained_weights_problem(program: ExportedProgram, untrained: Mapping[str, torch.Tensor]) -> str | None:
    """Why the model's first output means nothing. Many checkpoints lack a weight that it does not need."""
    if not untrained:
        return None
    needed = set(user_outputs(program)[:1])
    for node in reversed(program.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    read = {id(value) for node, value in weights(program).items() if node in needed}
    names = [name for name, weight in untrained.items() if id(weight) in read]
    return (
        f"the checkpoint lacks {listed(names)}, so the model's result would be random; "
        "name the class that it was saved from under `architectures` in config.json, or give a factory"
        if names
        else None
    )
