"""What sentence-transformers' files say of a model: its stages, its prompts and its length."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from opcarve.errors import InputError, cause_of
from opcarve.tasks.embed.pooling import OLD_FLAGS
from opcarve.tasks.shared.checkpoint import CHAT_TEMPLATE, Checkpoint

SETTINGS = "config_sentence_transformers.json"
_OLD_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
"""Early releases named the transformer's settings after its family."""
_POOLED = "sentence_embedding"


@dataclass(kw_only=True)
class Stages:
    max_length: int | None = None
    lower_case: bool = False
    pooling: list[str]
    pools_prompt: bool = True
    after_pooling: list[nn.Module] = field(default_factory=list)
    width: int | None = None
    """How many of the result's first elements are kept."""
    prompts: dict[str, str] = field(default_factory=lambda: {"query": "", "document": ""})
    default_prompt: str = ""
    notes: list[str] = field(default_factory=list)


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, activation: nn.Module, has_residual: bool) -> None:
        super().__init__()
        self.linear, self.activation_function = nn.Linear(inputs, outputs, bias), activation
        self.residual: nn.Module | None = None
        if has_residual:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


def _unsupported(checkpoint: Checkpoint, what: str) -> None:
    checkpoint.audit.obstacle(f"it {what}, which the task does not reproduce", "build it without --task")


def _audit_rest(checkpoint: Checkpoint, file: str, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
    """A stage is made from all that its file says, so what is left must be empty, or say what `defaults` does."""
    for key, value in settings.items():
        if value and value != defaults.get(key):
            checkpoint.unhonoured_key(file, key, value)


def audit_chat_template(checkpoint: Checkpoint) -> None:
    """Unless a model's files say how text goes in, sentence-transformers sends it through any chat template."""
    if checkpoint.tokenizer.chat_template:
        checkpoint.audit.unhonoured(CHAT_TEMPLATE, "the chat template, which sentence-transformers would apply,")


def transformer_settings(checkpoint: Checkpoint, task: str, output: str, named: str) -> tuple[int | None, bool]:
    """The length at which texts are cut, and whether they are made lower case.

    The model must be loaded for `task`, and its `output` for a text must be passed on under the name `named`.
    """
    files = [f"sentence_{family}_config.json" for family in _OLD_FAMILIES]
    file = next((file for file in files if checkpoint.read_json(file)), files[0])
    settings = dict(checkpoint.read_json(file, {}))
    found = settings.pop("max_seq_length", None), bool(settings.pop("do_lower_case", False))
    settings.pop("unpad_inputs", None)  # It changes the speed alone.
    if isinstance(modalities := settings.get("modality_config"), dict) and "message" in modalities:
        audit_chat_template(checkpoint)
        settings["modality_config"] = {name: way for name, way in modalities.items() if name != "message"}
    for_text = {"text": {"method": "forward", "method_output_name": output}}
    defaults = {"transformer_task": task, "modality_config": for_text, "module_output_name": named}
    _audit_rest(checkpoint, file, settings, defaults)
    return found


def _with_weights(checkpoint: Checkpoint, path: str, module: nn.Module) -> nn.Module:
    from safetensors.torch import load_file

    if (file := checkpoint.fetch(f"{path}/model.safetensors")).is_file():
        module.load_state_dict(load_file(file))
    else:
        module.load_state_dict(torch.load(checkpoint.fetch(f"{path}/pytorch_model.bin"), "cpu", weights_only=True))
    return module


def _activation(checkpoint: Checkpoint, name: str) -> nn.Module:
    found = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        _unsupported(checkpoint, f"has the activation {name}")
        return nn.Identity()
    return found()


def _after_pooling(checkpoint: Checkpoint, kind: str, path: str) -> nn.Module:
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
        _unsupported(checkpoint, f"has the stage {kind} after its pooling")
        return nn.Identity()
    if kind != "LayerNorm":  # These two pass over a key that is no argument of theirs.
        from sentence_transformers.sentence_transformer import modules

        arguments = inspect.signature(getattr(modules, kind).__init__).parameters
        settings = {key: value for key, value in settings.items() if key in arguments}
    names = {"module_input_name": _POOLED, "module_output_name": _POOLED}
    _audit_rest(checkpoint, f"{path}/config.json", settings, names)
    return _with_weights(checkpoint, path, module) if module.state_dict() else module


def _pooling(checkpoint: Checkpoint, path: str) -> Stages:
    if (settings := checkpoint.read_json(f"{path}/config.json")) is None:
        raise InputError(f"{checkpoint.label} lacks {path}/config.json, which says how it pools; copy it there")
    flagged = [mode for flag, mode in OLD_FLAGS.items() if settings.get(flag)]
    modes = settings.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [mode for mode in modes if mode not in OLD_FLAGS.values()]:
        _unsupported(checkpoint, f"pools by {unknown[0]!r}")
    known = {*OLD_FLAGS, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"}
    _audit_rest(checkpoint, f"{path}/config.json", {key: settings[key] for key in settings.keys() - known}, {})
    return Stages(pooling=modes, pools_prompt=settings.get("include_prompt", True))


def _listed_stages(checkpoint: Checkpoint, modules: list[dict[str, Any]]) -> Stages:
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", each["type"]) for each in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0]["path"]:
        _unsupported(checkpoint, f"has the stages {', '.join(kinds)}")
        return Stages(pooling=[])
    stages = _pooling(checkpoint, modules[1]["path"])
    stages.max_length, stages.lower_case = transformer_settings(
        checkpoint, "feature-extraction", "last_hidden_state", "token_embeddings"
    )
    stages.after_pooling = [
        _after_pooling(checkpoint, kind, each["path"]) for kind, each in zip(kinds[2:], modules[2:], strict=True)
    ]
    settings = checkpoint.read_json(SETTINGS, {})
    if (kind := settings.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        _unsupported(checkpoint, f"was saved as a {kind}")
    stages.prompts |= {name: prompt or "" for name, prompt in (settings.get("prompts") or {}).items()}
    if name := settings.get("default_prompt_name"):
        stages.default_prompt = stages.prompts[name]
    stages.width = settings.get("truncate_dim")
    return stages


def read_stages(checkpoint: Checkpoint) -> Stages:
    if modules := checkpoint.read_json("modules.json"):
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
    way = "its last token's vector" if is_causal else "the mean of its tokens' vectors"
    notes = [f"the model has no modules.json, so a text's embedding is {way}"]
    audit_chat_template(checkpoint)
    return Stages(pooling=["lasttoken" if is_causal else "mean"], notes=notes)
