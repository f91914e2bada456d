"""This module makes example inputs for a transformers model, from its configuration and its `forward`."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.sizes import InputShapes, require_rank
from opcarve.errors import InputError

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
"""These inputs always have one shape."""

_EXAMPLE_TOKENS = 64
_EXAMPLE_AUDIO_SAMPLES = 16_000
_DEFAULT_IMAGE_SIZE = 224
_TOKEN_TYPES = 2


def _image_size(config: Any, folder: str) -> Any:
    """Return the side, or the height and width, of the images that the model's processor or else its config names."""
    size = getattr(config, "image_size", _DEFAULT_IMAGE_SIZE)
    with suppress(OSError, ValueError):
        processor = json.loads(Path(folder, "preprocessor_config.json").read_bytes())
        stated = (processor.get("do_center_crop") and processor.get("crop_size")) or processor.get("size") or size
        if not isinstance(stated, Mapping):
            return stated
        return (stated["height"], stated["width"]) if "height" in stated else stated.get("shortest_edge", size)
    return size


def _image_shape(config: Any, folder: str) -> tuple[int, ...]:
    size = _image_size(config, folder)
    sides = (size, size) if isinstance(size, int) else size[-2:]
    return 1, getattr(config, "num_channels", 3), *sides


def _text_shapes(config: Any, parameters: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    names = ["input_ids"]
    if "attention_mask" in parameters:
        names.append("attention_mask")
    if "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1:
        names.append("token_type_ids")
    length = min(_EXAMPLE_TOKENS, getattr(config, "max_position_embeddings", None) or _EXAMPLE_TOKENS)
    return dict.fromkeys(names, (1, length))


def _default_shapes(model: Any, folder: str) -> dict[str, tuple[int, ...]]:
    config = model.config
    parameters = inspect.signature(model.forward).parameters
    main_input = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    takes_text_and_images = {"input_ids", "pixel_values"} <= parameters.keys()
    takes_spectrogram = hasattr(config, "num_mel_bins")
    shapes: dict[str, tuple[int, ...]] = {}
    if main_input == "input_ids" or takes_text_and_images:
        shapes |= _text_shapes(config.get_text_config(), parameters)
    if main_input == "pixel_values" or takes_text_and_images:
        shapes["pixel_values"] = _image_shape(getattr(config, "vision_config", config), folder)
    if main_input == "input_values" and takes_spectrogram:
        shapes[main_input] = 1, config.max_length, config.num_mel_bins
    elif main_input == "input_values":
        shapes[main_input] = 1, _EXAMPLE_AUDIO_SAMPLES
    elif main_input == "input_features" and takes_spectrogram and hasattr(config, "max_source_positions"):
        shapes[main_input] = 1, config.num_mel_bins, 2 * config.max_source_positions  # The encoder has a stride of 2.
    if not shapes:
        raise InputError(f"no example is known for {folder}'s input {main_input!r}; give a factory as file.py:factory")
    return shapes


def _place_end_tokens(tokens: torch.Tensor, config: Any) -> None:
    """Put an end token first and last in every row, and nowhere else.

    An encoder-decoder's classification head reads the last one, and needs as many in every row, at any length.
    """
    end = config.eos_token_id
    tokens[tokens == end] = (end + 1) % config.vocab_size
    tokens[:, [0, -1]] = end


def example_inputs(model: Any, folder: str, shapes: InputShapes) -> dict[str, torch.Tensor]:
    """Return seeded inputs for the model that was loaded from `folder`, of the usual sizes or those in `shapes`."""
    input_shapes = _default_shapes(model, folder)
    text_inputs = [name for name in TEXT_INPUTS if name in input_shapes]
    for name in input_shapes.keys() & shapes.keys():
        require_rank(name, shapes[name], input_shapes[name])
        input_shapes.update(dict.fromkeys(text_inputs if name in text_inputs else [name], shapes[name]))
    generator = torch.Generator().manual_seed(0)
    inputs = {}
    for name, shape in input_shapes.items():
        if name == "attention_mask":
            inputs[name] = torch.ones(shape, dtype=torch.int64)
        elif name == "input_ids":
            inputs[name] = torch.randint(model.config.get_text_config().vocab_size, shape, generator=generator)
        elif name == "token_type_ids":
            inputs[name] = torch.randint(_TOKEN_TYPES, shape, generator=generator)
        else:
            inputs[name] = torch.randn(shape, generator=generator)
    if "input_ids" in inputs and model.config.is_encoder_decoder and hasattr(model, "classification_head"):
        _place_end_tokens(inputs["input_ids"], model.config)
    return inputs
