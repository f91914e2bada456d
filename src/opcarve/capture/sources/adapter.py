"""This module merges a PEFT adapter, such as a LoRA, into its base model. peft itself does the arithmetic.

What is ours is to find the model that the adapter was trained on, and to refuse what peft would pass over: a setting
that it does not know, a weight that it leaves as it initialised it, and one for which it has no place.
"""

import copy
import dataclasses
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from opcarve.capture.sources import hub
from opcarve.capture.sources.huggingface import quiet_transformers, saved_class_name, skeleton_of
from opcarve.capture.sources.repository import Repository, read_json
from opcarve.capture.sources.weights.offload import DiskOffload
from opcarve.capture.sources.weights.shards import Shards
from opcarve.common.paths import user_path
from opcarve.errors import InputError, cause_of

_NAME = "default"
"""peft's name for a model's only adapter."""
_PREFIX = "base_model.model."
_BASE_KEY = "base_model_name_or_path"
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_LANGUAGE_MODELS = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config", "use_qalora")
"""With any of these, the adapted model is not its base with other weights."""
_IRREPRODUCIBLE_INITIALISATIONS = ("astra", "corda", "loftq", "lora_ga", "pissa_niter")
"""These change the base's weights before training, by data or random numbers that the adapter does not hold."""
_UNLIKELY_LABEL_COUNT = 7919
_SIZE_MISMATCH = re.compile(r"size mismatch for (\S+): .*?Size\((\[.*?\])\).*?Size\((\[.*?\])\)")


def _plain_name(key: str) -> str:
    """Return the name of a weight without the wrappers that peft puts round the model and its layers."""
    wrappers = (_NAME, "base_layer", "modules_to_save", "original_module", "token_adapter")
    return ".".join(part for part in key.removeprefix(_PREFIX).split(".") if part not in wrappers)


@contextmanager
def _untied(model: nn.Module) -> Iterator[None]:
    """Give each adapted layer a weight of its own, and afterwards tie again those that have stayed equal.

    An adapter on the embeddings leaves a tied head as it was, but merging into their one tensor would change both.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    adapted = {layer.get_base_layer() for layer in model.modules() if isinstance(layer, BaseTunerLayer)}
    sharers: dict[int, list[nn.Module]] = {}
    for layer in model.modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if weight is not None and uses[id(weight)] > 1:
            sharers.setdefault(id(weight), []).append(layer)
            if layer in adapted:
                layer.weight = nn.Parameter(weight.detach().clone())
    yield
    for first, *others in sharers.values():
        for layer in others:
            if torch.equal(layer.get_parameter("weight"), first.get_parameter("weight")):
                layer.weight = first.weight


def _offload_after_each_merge(model: nn.Module, offload: DiskOffload) -> None:
    """Make each adapted layer move its weights out of memory as soon as peft has merged them."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    def merge_and_offload(merge: Callable[..., None], base_layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        merge(*args, **kwargs)
        offload.spill_weights(base_layer)

    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            vars(layer)["merge"] = partial(merge_and_offload, layer.merge, layer.get_base_layer())


class Adapter:
    """An Adapter is the files that peft saves: adapter_config.json, and the weights that were trained."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._location = repository.location
        self._config_label = f"{hub.ADAPTER_CONFIG} of {self._location}"
        self._settings = read_json(repository.folder / hub.ADAPTER_CONFIG, self._config_label)

    def open_base(self) -> Repository:
        """Return the model that the adapter names. A relative path starts here, or else at the adapter's folder."""
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        remedy = f"set {_BASE_KEY} there to the base model's folder or its name on the hub"
        name = self._settings.get(_BASE_KEY)
        if not name or not isinstance(name, str):
            raise InputError(f"{self._config_label} names no base model; {remedy}")
        folder = next(filter(os.path.isdir, (user_path(name), self._repository.folder / name)), None)
        revision = self._settings.get("revision")
        try:
            if folder is None:
                validate_repo_id(name)
            base = Repository(os.fspath(folder) if folder else f"{name}@{revision}" if revision else name)
        except ValueError as error:
            cause = f" ({error})" if isinstance(error, InputError) else ""
            raise InputError(
                f"{self._config_label} names the base model {name}, which is not found{cause}; {remedy}"
            ) from error
        if base.holds(hub.ADAPTER_CONFIG):
            raise InputError(f"{self._config_label} names the base model {name}, which has an adapter itself; {remedy}")
        return base

    @cached_property
    def _weights(self) -> Shards:
        for name in hub.ADAPTER_WEIGHTS:
            if (path := self._repository.fetch(name)).is_file():
                return Shards(self._location, [path])
        raise InputError(
            f"{self._location} has {hub.ADAPTER_CONFIG} and lacks {hub.ADAPTER_WEIGHTS[0]}; "
            "download or save the adapter again"
        )

    @cached_property
    def _headers(self) -> dict[str, Tensor]:
        return {_plain_name(key): header for key, header in self._weights.headers.items()}

    def _refuse(self, setting: str, reason: str, remedy: str) -> NoReturn:
        raise InputError(f"{self._config_label} has {setting}={self._settings.get(setting)!r:.60}, {reason}; {remedy}")

    @cached_property
    def _peft_config(self) -> Any:
        """The settings as peft reads them, once those are refused with which a merge would not be the adapted model."""
        with quiet_transformers():
            import peft

        in_a_factory = "load it with peft in a factory, and give that as file.py:factory"
        unknown = f"which peft {peft.__version__} does not know", "upgrade peft, or correct the file"
        config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(str(self._settings.get("peft_type")))
        if config_class is None:
            self._refuse("peft_type", *unknown)
        fields = {field.name for field in dataclasses.fields(config_class)}
        for setting, value in self._settings.items():
            if value and setting not in fields:
                self._refuse(setting, *unknown)
            if value and setting in _UNMERGEABLE:
                self._refuse(setting, "which cannot be merged into the base's weights", in_a_factory)
        if str(self._settings.get("init_lora_weights")).lower().startswith(_IRREPRODUCIBLE_INITIALISATIONS):
            reason = "which changed the base's weights in a way that the adapter does not hold"
            self._refuse("init_lora_weights", reason, "give the model that merge_and_unload returns after training")
        with self._calling_peft():
            config = peft.PeftConfig.from_pretrained(str(self._repository.folder))
        if config.is_prompt_learning or config.is_adaption_prompt:
            self._refuse("peft_type", "which cannot be merged into the base's weights", in_a_factory)
        config.inference_mode = True
        if config.task_type not in _HEADS:  # The other tasks' wrappers add nothing to the weights.
            config.task_type = None
        return config

    def check(self) -> None:
        """Refuse whatever can be seen to be wrong without the base's weights."""
        _ = self._peft_config
        for key, weight in self._weights.items():
            if not weight.isfinite().all():
                raise InputError(
                    f"{_plain_name(key)} in {self._weights.paths[key].name} of {self._location} is not finite; "
                    "give an adapter whose training did not diverge"
                )

    def merged_weights(self) -> int:
        """Return the number of the base's weights that low-rank pairs of linear layers change."""
        pairs = (
            (left, self._headers.get(name.replace(".lora_A.", ".lora_B."))) for name, left in self._headers.items()
        )
        return sum(left.shape[-1] * len(right) for left, right in pairs if right is not None and right is not left)

    def _fit(self, skeleton: nn.Module) -> int:
        """Return how many of the adapter's weights belong to a layer that this model has."""
        layers = {name for name, layer in skeleton.named_modules() if list(layer.parameters(recurse=False))}
        return sum(any(name.rsplit(".", depth)[0] in layers for depth in (1, 2)) for name in self._headers)

    def _trained_class(self, config: Any) -> str:
        """Return the class that the adapter was trained on. Its settings may not say, but its weights' names do."""
        import transformers

        task = str(self._settings.get("task_type"))
        stated = (self._settings.get("auto_mapping") or {}).get("base_model_class")
        names = [stated, _HEADS.get(task), saved_class_name(config), _LANGUAGE_MODELS.get(task), "AutoModel"]
        skeletons = []
        for name in dict.fromkeys(name for name in names if name and hasattr(transformers, name)):
            loader = getattr(transformers, name)
            if name.startswith("Auto"):
                suits = type(config) in loader._model_mapping
            else:
                suits = isinstance(config, getattr(loader, "config_class", ()))
            if suits:
                skeletons.append(skeleton_of(name, config))
        return type(max(skeletons, key=self._fit)).__name__

    def adapt_config(self, config: Any) -> None:
        """Make the base's config that of the adapted model, which may have another head, vocabulary or labels."""
        config.architectures = [trained_class := self._trained_class(config)]
        probe = copy.deepcopy(config)
        probe.num_labels = _UNLIKELY_LABEL_COUNT
        skeleton = skeleton_of(trained_class, probe)
        has_vocabulary = hasattr(config.get_text_config(), "vocab_size") and skeleton.main_input_name == "input_ids"
        embeddings = getattr(skeleton.get_input_embeddings(), "weight", None) if has_vocabulary else None
        vocabulary_size = config.get_text_config().vocab_size if has_vocabulary else 0
        for name, weight in skeleton.named_parameters(remove_duplicate=False):
            if name not in self._headers or weight.ndim != 2:
                continue
            rows, expected_rows = len(self._headers[name]), len(weight)
            if weight is embeddings:
                config.get_text_config().vocab_size = vocabulary_size + rows - expected_rows
            elif expected_rows == _UNLIKELY_LABEL_COUNT and rows != config.num_labels:
                config.num_labels = rows

    def _another_base(self, difference: str) -> InputError:
        named = self._settings.get(_BASE_KEY)
        return InputError(
            f"the adapter in {self._location} is for another base model: {difference}; "
            f"give it the base that it was trained on{f', which it names as {named}' if named else ''}"
        )

    def _no_place_for(self, key: str, model: nn.Module) -> InputError:
        return self._another_base(f"this {type(model).__name__} has no place for {_plain_name(key)}")

    @contextmanager
    def _calling_peft(self) -> Iterator[None]:
        """Hide peft's warnings, whose causes are refused or mended here, and word its errors."""
        file = next(iter(self._weights.paths.values()), self._repository.folder).name
        try:
            with quiet_transformers(), warnings.catch_warnings(action="ignore"):
                yield
        except (InputError, MemoryError):
            raise
        except Exception as error:
            if mismatch := _SIZE_MISMATCH.search(str(error)):
                key, stored, needed = mismatch.groups()
                difference = f"{_plain_name(key)} is {stored} in {file}, and this base needs {needed}"
                raise self._another_base(difference) from error
            if isinstance(error, KeyError) and str(error.args[0]).startswith(_PREFIX):
                raise self._another_base(f"{file} lacks {_plain_name(error.args[0])}") from error
            raise InputError(
                f"peft cannot merge the adapter in {self._location}: {cause_of(error)}; "
                f"correct its {hub.ADAPTER_CONFIG}, or give it the base that it was trained on"
            ) from error

    def attach(self, model: Any) -> Any:
        """Return the model as a PeftModel that has every one of the adapter's weights, and no other."""
        import peft

        with self._calling_peft():
            try:
                adapted = peft.get_peft_model(model, copy.deepcopy(self._peft_config))
            except peft.NoMatchingPeftModuleError as error:
                raise self._no_place_for(next(iter(self._headers), "its target_modules"), model) from error
            report = adapted.load_adapter(
                str(self._repository.folder),
                _NAME,
                torch_device="cpu",
                key_mapping=getattr(model, "_checkpoint_conversion_mapping", None),
                strict_adapter_check="ignore",
            )
        if report.unexpected_keys:
            raise self._no_place_for(report.unexpected_keys[0], model)
        if report.missing_keys:
            raise self._another_base(f"it lacks {_plain_name(report.missing_keys[0])}")
        return adapted

    def merge_into(self, model: Any, offload: DiskOffload | None = None) -> Any:
        """Return the adapted model as plain layers. `model`, in float32, is changed."""
        adapted = self.attach(model)
        if offload:
            _offload_after_each_merge(adapted, offload)
        is_tied = getattr(model.config, "tie_word_embeddings", False)
        with self._calling_peft(), torch.no_grad(), _untied(adapted):
            merged = adapted.merge_and_unload()
        if is_tied:  # peft may have cleared this, and some models scale their logits by it.
            merged.config.tie_word_embeddings = True
        if offload:
            offload.spill_weights(merged)
        return merged.requires_grad_().eval()
