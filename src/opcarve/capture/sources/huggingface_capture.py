"""This module loads a Hugging Face model for capture without a task: one pass, with example inputs."""

import logging
from typing import Any

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.sizes import InputShapes
from opcarve.capture.sources.huggingface import MAX_LISTED_WEIGHTS
from opcarve.capture.sources.huggingface_examples import TEXT_INPUTS, example_inputs
from opcarve.capture.sources.model_size import SizeCheck
from opcarve.capture.sources.pretrained import UNKNOWN_METHOD, Pretrained
from opcarve.capture.sources.weights.quantisation import UNQUANTISED_REMEDY
from opcarve.common import extras
from opcarve.errors import InputError, listed

log = logging.getLogger(__name__)

_INPUT_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}


def _for_inference(model: Any, location: str) -> Any:
    """Return the part of a model that runs in one pass, with its KV cache switched off."""
    config = model.config
    if config.is_encoder_decoder and (model.can_generate() or model.base_model is model):
        log.info("%s is an encoder-decoder; taking its encoder (a factory can give the rest)", location)
        model = model.get_encoder()
    model.config.use_cache = False
    model.config.get_text_config().use_cache = False
    return model.eval()


def _require_faithful_load(pretrained: Pretrained) -> None:
    """Refuse a checkpoint that would load as another model. Only a task can be told to ignore a setting."""
    unhonoured = pretrained.unhonoured_settings()
    if UNKNOWN_METHOD in unhonoured:
        raise InputError(
            f"{pretrained.location} has {unhonoured[UNKNOWN_METHOD]} so its integers would be taken for the weights; "
            f"{UNQUANTISED_REMEDY}"
        )
    if unhonoured:
        flags = " ".join(f"--ignore {name}" for name in unhonoured)
        raise InputError(
            f"{pretrained.location} asks for {' and '.join(unhonoured.values())}, which is not honoured; "
            f"to go on with its quantised weights alone, build it with --task and {flags}, "
            "or take that setting out of its config.json"
        )


def load_with_examples(
    location: str, shapes: InputShapes, *, mapped: bool = False, check_size: SizeCheck | None = None
) -> EagerModel:
    """Load a model for capture, with example inputs of the usual sizes or those in `shapes`."""
    extras.require("hf", "a Hugging Face model")
    log.info("loading %s", location)
    pretrained = Pretrained(location)
    _require_faithful_load(pretrained)
    loaded = pretrained.load(mapped=mapped, check_size=check_size)
    if loaded.missing:
        log.warning(
            "the checkpoint lacks these weights, which are random: %s", listed(loaded.missing, MAX_LISTED_WEIGHTS)
        )
    untrained = {name: weight for name, weight in loaded.model.named_parameters() if name in loaded.missing}
    model = _for_inference(loaded.model, location)
    inputs = example_inputs(model, str(pretrained.folder_for("AutoImageProcessor")), shapes)
    linked = [name for name in TEXT_INPUTS if name in inputs]
    defaults = {name: value for name, value in _INPUT_DEFAULTS.items() if name in inputs}
    return EagerModel(model, (), inputs, defaults, linked, untrained)
