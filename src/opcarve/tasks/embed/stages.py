"""Reading an embedder's stages and prompts from sentence-transformers' files."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from opcarve.errors import InputError, cause_of
from opcarve.tasks.embed.pooling import MODES_BY_FLAG
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.sentence_files import (
    MODULES_FILE,
    SETTINGS_FILE,
    TransformerSettings,
    audit_chat_template,
    audit_remaining,
    read_transformer_settings,
)

_POOLED = "sentence_embedding"
"""The name under which the stages pass on the pooled vector."""


@dataclass(kw_only=True)
class Stages:
    """All that sentence-transformers does to a text beside running the model."""

    transformer: TransformerSettings = field(default_factory=TransformerSettings)
    pooling: list[str]
    """The pooling modes, whose results are concatenated."""
    pools_prompt: bool = True
    """Whether a prompt's tokens count in the pooling."""
    after_pooling: list[nn.Module] = field(default_factory=list)
    width: int | None = None
    """How many of the result's first elements are kept."""
    prompts: dict[str, str] = field(default_factory=lambda: {"query": "", "document": ""})
    default_prompt: str = ""
    notes: list[str] = field(default_factory=list)


class Dense(nn.Module):
    """sentence-transformers' stage of that name. Its attributes are named as the saved weights are."""

    def __init__(self, inputs: int, outputs: int, bias: bool, activation: nn.Module, has_residual: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias)
        self.activation_function = activation
        self.residual: nn.Module | None = None
        if has_residual:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class Normalize(nn.Module):
    """The stage that gives each embedding a length of 1."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


def _note_unsupported(checkpoint: Checkpoint, what: str) -> None:
    checkpoint.audit.note_obstacle(f"it {what}, which the task does not reproduce", "build it without --task")


def _with_weights(checkpoint: Checkpoint, path: str, module: nn.Module) -> nn.Module:
    """Load a stage's weights from its folder, `path`, into the module."""
    from safetensors.torch import load_file

    if (file := checkpoint.fetch(f"{path}/model.safetensors")).is_file():
        module.load_state_dict(load_file(file))
    else:
        module.load_state_dict(torch.load(checkpoint.fetch(f"{path}/pytorch_model.bin"), "cpu", weights_only=True))
    return module


def _activation(checkpoint: Checkpoint, name: str) -> nn.Module:
    activation_class = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(activation_class, type) and issubclass(activation_class, nn.Module)):
        _note_unsupported(checkpoint, f"has the activation {name}")
        return nn.Identity()
    return activation_class()


def _stage_after_pooling(checkpoint: Checkpoint, kind: str, path: str) -> nn.Module:
    """Return the module for a stage of the class `kind`, whose files are in the folder `path`."""
    settings = dict(checkpoint.read_json(f"{path}/config.json", {}) if path else {})
    module: nn.Module
    if kind == "Dense":
        activation = _activation(checkpoint, settings.pop("activation_function", "torch.nn.Tanh"))
        sizes = settings.pop("in_features"), settings.pop("out_features")
        module = Dense(*sizes, settings.pop("bias", True), activation, settings.pop("use_residual", False))
    elif kind == "LayerNorm":
        module = nn.Sequential()
        module.add_module("norm", nn.LayerNorm(settings.pop("dimension")))
    elif kind == "Normalize":
        module = Normalize()
    elif kind == "Dropout":
        return nn.Identity()
    else:
        _note_unsupported(checkpoint, f"has the stage {kind} after its pooling")
        return nn.Identity()
    if kind != "LayerNorm":  # Dense and Normalize pass over a key that is no argument of theirs.
        from sentence_transformers.sentence_transformer import modules

        arguments = inspect.signature(getattr(modules, kind).__init__).parameters
        settings = {key: value for key, value in settings.items() if key in arguments}
    names = {"module_input_name": _POOLED, "module_output_name": _POOLED}
    audit_remaining(checkpoint, f"{path}/config.json", settings, names)
    return _with_weights(checkpoint, path, module) if module.state_dict() else module


def _read_pooling(checkpoint: Checkpoint, path: str) -> Stages:
    if (settings := checkpoint.read_json(f"{path}/config.json")) is None:
        raise InputError(f"{checkpoint.label} lacks {path}/config.json, which says how it pools; copy it there")
    flagged = [mode for flag, mode in MODES_BY_FLAG.items() if settings.get(flag)]
    modes = settings.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [mode for mode in modes if mode not in MODES_BY_FLAG.values()]:
        _note_unsupported(checkpoint, f"pools by {unknown[0]!r}")
    known = {*MODES_BY_FLAG, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"}
    audit_remaining(checkpoint, f"{path}/config.json", {key: settings[key] for key in settings.keys() - known}, {})
    return Stages(pooling=modes, pools_prompt=settings.get("include_prompt", True))


def _listed_stages(checkpoint: Checkpoint, modules: list[dict[str, Any]]) -> Stages:
    """Return the stages that modules.json lists, which must begin with the transformer and its pooling."""
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", module["type"]) for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0]["path"]:
        _note_unsupported(checkpoint, f"has the stages {', '.join(kinds)}")
        return Stages(pooling=[])
    stages = _read_pooling(checkpoint, modules[1]["path"])
    stages.transformer = read_transformer_settings(
        checkpoint,
        transformer_task="feature-extraction",
        model_output="last_hidden_state",
        stage_output="token_embeddings",
    )
    for kind, module in zip(kinds[2:], modules[2:], strict=True):
        stages.after_pooling.append(_stage_after_pooling(checkpoint, kind, module["path"]))
    settings = checkpoint.read_json(SETTINGS_FILE, {})
    saved_as = settings.get("model_type", "SentenceTransformer")
    if saved_as != "SentenceTransformer":
        _note_unsupported(checkpoint, f"was saved as a {saved_as}")
    stages.prompts |= {name: prompt or "" for name, prompt in (settings.get("prompts") or {}).items()}
    if name := settings.get("default_prompt_name"):
        stages.default_prompt = stages.prompts[name]
    stages.width = settings.get("truncate_dim")
    return stages


def read_stages(checkpoint: Checkpoint) -> Stages:
    """Return the model's stages, or without a modules.json those that sentence-transformers would assume."""
    if modules := checkpoint.read_json(MODULES_FILE):
        try:
            return _listed_stages(checkpoint, modules)
        except InputError:
            raise
        except Exception as error:  # A wrong key or type in a file of settings, or any fault in a file of weights.
            raise InputError(
                f"cannot read the stages that modules.json of {checkpoint.label} lists: {cause_of(error)}; "
                "save the model again with sentence-transformers"
            ) from error
    config = checkpoint.config
    is_causal = (config.architectures or [""])[0].endswith("ForCausalLM") and getattr(config, "is_causal", True)
    pooled = "its last token's vector" if is_causal else "the mean of its tokens' vectors"
    notes = [f"the model has no modules.json, so a text's embedding is {pooled}"]
    audit_chat_template(checkpoint)
    return Stages(pooling=["lasttoken" if is_causal else "mean"], notes=notes)
