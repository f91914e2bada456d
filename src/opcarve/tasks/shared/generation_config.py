"""The audit of transformers' `GenerationConfig`, for every task whose reference is transformers' `generate`."""

from collections.abc import Collection
from typing import Any

from opcarve.tasks.shared.audit import attributes_read
from opcarve.tasks.shared.checkpoint import Checkpoint

FILE = "generation_config.json"

WITHOUT_EFFECT = frozenset(
    {
        # Records of where the file came from.
        *("transformers_version", "_from_model_config"),
        # What `generate` returns beside the tokens.
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
        # How the same logits are computed.
        *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size"),
        *("compile_config", "disable_compile", "continuous_batching_config"),
        # Speculative decoding, which keeps only the tokens that the model would have chosen.
        *("prompt_lookup_num_tokens", "max_matching_ngram_size", "use_mtp", "speculation_type", "assistant_early_exit"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "target_lookbehind"),
        # This acts on NaN, which a build refuses to choose from.
        "remove_invalid_values",
    }
)
"""The fields that change no token."""
ONLY_WITH_BEAMS = frozenset(
    {"length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty", "low_memory", "renormalize_logits"}
)
"""The fields that change no token while `num_beams` is 1. Without beams, renormalising shifts all logits alike."""
_NEUTRAL = {"guidance_scale": 1, "penalty_alpha": 0}
"""The values that turn a field off, beside transformers' own defaults."""


def _load(checkpoint: Checkpoint) -> tuple[Any, str]:
    """Return the generation config as `from_pretrained` gives it to the model, and the file that it came from."""
    if checkpoint.read_json(FILE) is not None:
        return checkpoint.load("GenerationConfig"), FILE
    return checkpoint.load("GenerationConfig", config_file_name="config.json", _from_model_config=True), "config.json"


def _is_neutral(name: str, value: Any, defaults: dict[str, Any]) -> bool:
    """Return whether a field with this value leaves `generate` as it would be without the field."""
    if name == "cache_implementation":
        return bool(value != "quantized")
    default = defaults.get(name)
    is_empty = value is False or value in ([], {})
    return value is None or value == default or (is_empty and not default)


def audit_generation_config(checkpoint: Checkpoint, model_class: type, honoured: Collection[str]) -> dict[str, Any]:
    """Note each stated setting that `model_class.generate` reads and that is not among `honoured`.

    Return the stated settings, less those that the user chose to ignore.
    """
    config, file = _load(checkpoint)
    fields = vars(type(config)()).keys() | attributes_read(model_class, "generation_config")
    # Only the defaults of lengths depend on the call, so a stated length always counts.
    defaults = config._get_default_generation_params() | _NEUTRAL | {"max_length": None}
    stated = {name: value for name, value in vars(config).items() if name in fields and value is not None}
    has_beams = (
        stated.get("num_beams", 1) != 1 and "num_beams" in honoured and not checkpoint.audit.ignores("num_beams")
    )
    idle = WITHOUT_EFFECT if has_beams else WITHOUT_EFFECT | ONLY_WITH_BEAMS
    for name, value in sorted(stated.items()):
        has_effect = name not in idle and not name.startswith("_") and not _is_neutral(name, value, defaults)
        if checkpoint.audit.ignores(name) or (has_effect and name not in honoured):
            checkpoint.audit.note_unhonoured_value(name, value, file)
    return {name: value for name, value in stated.items() if not checkpoint.audit.ignores(name)}


def drop_ignored(checkpoint: Checkpoint, generation_config: Any) -> None:
    """Take out of the reference what the user chose to ignore, and nothing else."""
    fields = vars(type(generation_config)())
    for name in checkpoint.audit.ignored:
        if name in fields:
            setattr(generation_config, name, None)
        else:
            vars(generation_config).pop(name, None)
