"""The settings in sentence-transformers' files that embedders and cross-encoders share."""

from dataclasses import dataclass
from typing import Any

from opcarve.tasks.shared.checkpoint import CHAT_TEMPLATE, Checkpoint

MODULES_FILE = "modules.json"
SETTINGS_FILE = "config_sentence_transformers.json"
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
"""Early releases named the transformer's file of settings after the model's family."""


@dataclass(frozen=True, kw_only=True)
class TransformerSettings:
    """The honoured settings of the first stage, which is the transformer itself."""

    max_seq_length: int | None = None
    do_lower_case: bool = False


def audit_remaining(checkpoint: Checkpoint, file: str, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Note each setting that we have not read, unless it is empty or its default. A stage is made from all its file."""
    for key, value in settings.items():
        if value and value != defaults.get(key):
            checkpoint.note_unhonoured_key(file, key, value)


def audit_chat_template(checkpoint: Checkpoint) -> None:
    """Note a chat template. Unless the files say how text goes in, sentence-transformers sends it through that."""
    if checkpoint.tokenizer.chat_template:
        checkpoint.audit.note_unhonoured(CHAT_TEMPLATE, "the chat template, which sentence-transformers would apply,")


def read_transformer_settings(
    checkpoint: Checkpoint,
    *,
    transformer_task: str,
    model_output: str,
    stage_output: str,
    applies_template: bool = False,
) -> TransformerSettings:
    """Read the first stage's file, and note whatever in it is not honoured.

    The stage must load the model for `transformer_task`, and pass on its `model_output` under the name `stage_output`.
    A chat template is noted too, unless the task `applies_template`.
    """
    files = [f"sentence_{family}_config.json" for family in _FAMILIES]
    file = next((file for file in files if checkpoint.read_json(file)), files[0])
    settings = dict(checkpoint.read_json(file, {}))
    honoured = TransformerSettings(
        max_seq_length=settings.pop("max_seq_length", None), do_lower_case=bool(settings.pop("do_lower_case", False))
    )
    settings.pop("unpad_inputs", None)  # It changes the speed alone.
    modalities = settings.get("modality_config")
    if isinstance(modalities, dict) and "message" in modalities:
        if not applies_template:
            audit_chat_template(checkpoint)
        settings["modality_config"] = {name: config for name, config in modalities.items() if name != "message"}
    defaults = {
        "transformer_task": transformer_task,
        "modality_config": {"text": {"method": "forward", "method_output_name": model_output}},
        "module_output_name": stage_output,
    }
    audit_remaining(checkpoint, file, settings, defaults)
    return honoured


def make_lower_case(tokenizer: Any) -> None:
    """Make the tokenizer lower the case of a text before all else, as `do_lower_case` asks."""
    from tokenizers import normalizers

    backend = tokenizer.backend_tokenizer
    existing = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
