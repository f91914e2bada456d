"""This module loads a Hugging Face model as it was saved: whole or in shards, quantised, or as an adapter and its base.

A checkpoint of plain floats is left to transformers' own loader, unless it is large and is to stay in its files. Any
other goes through `weights/`.
"""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.sources import hub, huggingface
from opcarve.capture.sources.adapter import Adapter
from opcarve.capture.sources.huggingface import Loaded
from opcarve.capture.sources.model_size import ModelSize, SizeCheck, always_used_part, linear_weights
from opcarve.capture.sources.repository import Repository
from opcarve.capture.sources.weights import methods
from opcarve.capture.sources.weights.offload import DiskOffload
from opcarve.capture.sources.weights.quantisation import UNQUANTISED_REMEDY, Quantisation
from opcarve.capture.sources.weights.reader import CheckpointWeights, refuse_codes
from opcarve.capture.sources.weights.shards import Shards
from opcarve.errors import InputError, cause_of, listed

UNKNOWN_METHOD = "quantization_config"
"""The setting that is not honoured when neither opcarve nor transformers knows the method."""
MIN_MAPPED_MODEL = 1 << 26
"""A model with fewer weights than this is loaded into memory, even where it may be mapped."""
_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".index.json")


def _is_tokenizer_file(name: str) -> bool:
    stems = ("tokenizer", "vocab", "merges", "special_tokens_map", "added_tokens", "chat_template", "additional_chat")
    return name.startswith(stems) or name.endswith(".model")


@dataclass(frozen=True)
class _MappedModel:
    """This record holds what another library needs to load a mapped model again without a copy of its weights."""

    config: Any
    weights: Mapping[str, torch.Tensor]


class Pretrained:
    """A Pretrained is a model in a folder or on the hub. An adapter's files come before its base's."""

    def __init__(self, location: str, *, with_adapter: bool = True) -> None:
        self.location = location
        self.own = Repository(location)
        """The repository that the user named."""
        self.has_adapter = self.own.holds(hub.ADAPTER_CONFIG)
        adapter = Adapter(self.own) if self.has_adapter else None
        self.base = adapter.open_base() if adapter and not self.own.has_weights() else self.own
        """The repository of the whole model's weights."""
        self.adapter = adapter if with_adapter else None
        self._repositories = list(dict.fromkeys([self.own, self.base]))
        self._mapped: _MappedModel | None = None

    @property
    def is_local(self) -> bool:
        """Whether loading the weights downloads nothing."""
        return self.base.is_local

    def fetch_processors(self) -> None:
        """Download the tokenizer, the image processor or the feature extractor."""
        for repository in self._repositories:
            repository.fetch_processors()

    def _repositories_for(self, name: str) -> list[Repository]:
        """Return where to look for a file. A tokenizer comes whole from one place, so that two are never mixed."""
        return [self.own] if _is_tokenizer_file(name) and self.own.holds(*_TOKENIZER_FILES) else self._repositories

    def has_file(self, name: str) -> bool:
        """Return whether the model has this file, fetched or not."""
        return any(repository.has_file(name) for repository in self._repositories_for(name))

    def fetch(self, name: str) -> Path:
        """Download one more file if the model has it, and return its path in any case."""
        holders = (repository for repository in self._repositories_for(name) if repository.has_file(name))
        return next(holders, self.own).fetch(name)

    def _holder_of(self, *names: str) -> Repository:
        return next((repository for repository in self._repositories if repository.holds(*names)), self.base)

    def folder_for(self, loader: str) -> Path:
        """Return the folder from which transformers' class called `loader`, such as AutoTokenizer, is to load."""
        if loader == "GenerationConfig":
            holder = self._holder_of(_GENERATION_CONFIG)
            return (holder if holder.holds(_GENERATION_CONFIG) else self._holder_of(_CONFIG)).folder
        return self._holder_of(*(_TOKENIZER_FILES if "Tokenizer" in loader else _PROCESSOR_FILES)).folder

    @cached_property
    def _base_config(self) -> Any:
        return huggingface.load_config(self.base.location, str(self.base.folder))

    @cached_property
    def _quantisation_settings(self) -> dict[str, Any]:
        with huggingface.loading(self.base.location):
            return methods.stated_quantisation(self._base_config)

    @cached_property
    def _quantisation(self) -> Quantisation | None:
        with huggingface.loading(self.base.location):
            return methods.decoder_for(self.base.location, self._quantisation_settings)

    @cached_property
    def _is_quantised_by_transformers(self) -> bool:
        """Whether the method is one that only transformers can load, with the help of the method's own package."""
        if not self._quantisation_settings or self._quantisation:
            return False
        with huggingface.quiet_transformers():
            return methods.is_known_to_transformers(self._quantisation_settings)

    def unhonoured_settings(self) -> dict[str, str]:
        """Describe, by its name, each setting that would change the answers and that `load` leaves out."""
        if self._quantisation:
            return self._quantisation.unhonoured
        if not self._quantisation_settings or self._is_quantised_by_transformers:
            return {}
        method = methods.method_of(self._quantisation_settings)
        return {UNKNOWN_METHOD: f"a quantization_config in {_CONFIG} with the unknown method {method!r},"}

    def load_config(self) -> Any:
        """Return the config of the model that `load` gives. An adapter's own config.json comes before its base's."""
        holder = self._holder_of(_CONFIG)
        config = huggingface.load_config(holder.location, str(holder.folder))
        if not self._is_quantised_by_transformers:
            methods.remove_quantisation(config)
        if self.adapter:
            with huggingface.loading(self.location):
                self.adapter.check()
                self.adapter.adapt_config(config)
        return config

    def _open_shards(self) -> Shards:
        self.base.fetch_weights()
        forms = filter(None, (getattr(self._base_config, "transformers_weights", None), *hub.WEIGHTS))
        name = next(filter(self.base.holds, forms), None)
        if name is None:
            raise InputError(
                f"{self.base.location} has no weights: it lacks {hub.WEIGHTS[0]}, and {hub.WEIGHTS[1]} for shards; "
                "download or save the model again"
            )
        extra = filter(self.base.holds, getattr(type(self._base_config), "extra_files", ()))
        return Shards(self.base.location, [self.base.folder / file for file in (name, *extra)])

    def weights(self, skeleton: Any, offload: DiskOffload | None = None) -> CheckpointWeights:
        """Return the checkpoint's weights, without the adapter, to read one at a time for a model like `skeleton`."""
        if self._is_quantised_by_transformers:
            raise InputError(
                f"opcarve cannot decode the method {methods.method_of(self._quantisation_settings)!r} in {_CONFIG} of "
                f"{self.base.location}, which it must do for an adapter; {UNQUANTISED_REMEDY}"
            )
        return CheckpointWeights(self._open_shards(), self._quantisation, skeleton, offload)

    @property
    def _is_left_to_transformers(self) -> bool:
        return not (self.has_adapter or self._quantisation)

    def _size(self, skeleton: Any) -> ModelSize:
        part = always_used_part(skeleton)
        counts = [weight.numel() for weight in part.parameters()]
        # A quantised checkpoint leaves the head in floats.
        decoded = linear_weights(getattr(part, "base_model", part)) if self._quantisation else 0
        return ModelSize(
            location=self.location,
            weights=sum(counts),
            linear_weights=linear_weights(part),
            largest_weight=max(counts, default=0),
            computed_weights=decoded + (self.adapter.merged_weights() if self.adapter else 0),
            download_bytes=self.base.bytes_to_fetch(),
            download_folder=self.base.folder,
        )

    def _load_from_tensors(self, config: Any, skeleton: Any, offload: DiskOffload | None) -> Loaded:
        if self.adapter:
            trained = huggingface.skeleton_of(huggingface.saved_class_name(config), config)
            loaded = self._load_adapted(self.adapter, trained, skeleton, offload)
        else:
            stored = self.weights(skeleton, offload)
            loaded = huggingface.load_tensors(skeleton, stored, offload)
        self._restore_what_files_give(loaded.model)
        if offload and self._is_left_to_transformers:
            self._mapped = _MappedModel(config, stored)
        elif offload:
            weights = {name: weight for name, weight in loaded.model.state_dict().items() if name not in loaded.missing}
            saved_config = copy.deepcopy(loaded.model.config)
            saved_config.architectures = [type(loaded.model).__name__]
            self._mapped = _MappedModel(saved_config, weights)
        return loaded

    def load(self, loader: str | None = None, *, mapped: bool = False, check_size: SizeCheck | None = None) -> Loaded:
        """Load the model in float32. `loader` names another class than the one that it was saved from.

        If it may be `mapped`, a large model's matrices stay in files. Only opcarve's own compiler takes those.
        `check_size` may refuse a large model before its weights are downloaded.
        """
        config = self.load_config()
        loader = loader or huggingface.saved_class_name(config)
        loading = partial(huggingface.loading, self.location, is_quantised=self._is_quantised_by_transformers)
        with loading():
            needs_skeleton = mapped or check_size or not self._is_left_to_transformers
            skeleton: Any = huggingface.skeleton_of(loader, config) if needs_skeleton else None
            is_large = skeleton is not None and skeleton.num_parameters() >= MIN_MAPPED_MODEL
            size = self._size(skeleton) if check_size and is_large else None
        if check_size and size:
            check_size(size)
        offload = DiskOffload() if mapped and is_large and not self._is_quantised_by_transformers else None
        with loading():
            if offload or not self._is_left_to_transformers:
                loaded = self._load_from_tensors(config, skeleton, offload)
            else:
                shards = self._open_shards()
                if not self._is_quantised_by_transformers:
                    refuse_codes(shards)
                del shards
                loaded = huggingface.load_folder(loader, self.base.folder)
        huggingface.check_loaded(self.location, str(self.base.folder), loaded)
        return loaded

    @torch.no_grad()
    def _load_adapted(self, adapter: Adapter, trained: Any, wanted: Any, offload: DiskOffload | None) -> Loaded:
        """Merge the adapter into a model like the skeleton `trained`, and return that as a model like `wanted`."""
        stored = self.weights(trained, offload)
        base = huggingface.load_tensors(trained, stored, offload)
        # The adapter may bring what the base lacks, such as a new head. NaN marks what it leaves as it was.
        lacking = {*base.missing, *base.misshapen}
        initial = {name: weight.clone() for name, weight in base.model.state_dict().items() if name in lacking}
        for name, weight in base.model.state_dict().items():
            if name in lacking and weight.is_floating_point():
                weight.fill_(torch.nan)
        model = adapter.merge_into(base.model, offload)
        weights = model.state_dict()
        untrained = [name for name, weight in weights.items() if lacking and weight.isnan().any()]
        if resized := [name for name in untrained if name not in base.missing]:
            raise InputError(
                f"the adapter in {self.location} needs other shapes for {listed(resized)} than {self.base.location} "
                "has, and does not hold them; give it the base that it was trained on"
            )
        for name in untrained:
            weights[name].copy_(initial[name])
        if type(wanted) is type(model):
            return Loaded(model, untrained, base.unexpected, [])
        left_out = {name: stored[name] for name in base.unexpected if name in stored}  # Such as a head that is wanted.
        kept = {name: weights[name] for name in weights.keys() - untrained}
        return huggingface.load_tensors(wanted, left_out | kept, offload)

    def _restore_what_files_give(self, model: Any) -> None:
        """Give a model that was made from tensors what transformers would have read from its folder."""
        import transformers

        model.config.name_or_path = model.name_or_path = str(self.own.folder)
        if model.can_generate():
            folder = self.folder_for("GenerationConfig")
            file = _GENERATION_CONFIG if (folder / _GENERATION_CONFIG).is_file() else _CONFIG
            options = {"_from_model_config": True} if file == _CONFIG else {}
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder, file, **options)

    def _save_weights(self, folder: Path, loader: str | None) -> None:
        import transformers

        model = self.load(loader).model
        model.generation_config = transformers.GenerationConfig()  # Saving refuses some that loading takes.
        try:
            with huggingface.quiet_transformers():
                model.save_pretrained(folder)
        except Exception as error:  # safetensors has an error of its own for a full disk.
            raise InputError(
                f"cannot write the float32 weights of {self.location} for its reference in {folder}: "
                f"{cause_of(error)}; make room there, or set TMPDIR to another folder"
            ) from error
        (folder / _GENERATION_CONFIG).unlink(missing_ok=True)

    def _link_files(self, folder: Path) -> None:
        """Link the model's other files into a folder, leaving out the stored weights if that has its own."""
        has_weights = (folder / _CONFIG).exists()
        for repository in self._repositories:
            for parent, _, files in os.walk(repository.folder, followlinks=True):
                for path in (Path(parent, file) for file in files):
                    name = path.relative_to(repository.folder)
                    is_weights = len(name.parts) == 1 and path.name.endswith(_WEIGHT_SUFFIXES)
                    is_replaced = (has_weights and is_weights) or str(name) == hub.ADAPTER_CONFIG
                    is_hidden = repository not in self._repositories_for(str(name)) or os.path.lexists(folder / name)
                    if not (is_replaced or is_hidden):
                        (folder / name).parent.mkdir(parents=True, exist_ok=True)
                        (folder / name).symlink_to(path.absolute())

    @contextmanager
    def _folder(self, save_model: Callable[[Path], None], is_editable: bool) -> Iterator[Path]:
        self.base.fetch_weights()
        if self._is_left_to_transformers and not is_editable:
            yield self.own.folder
            return
        with tempfile.TemporaryDirectory(prefix="opcarve-") as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            if self.adapter or self._quantisation:
                save_model(folder)
            self._link_files(folder)
            yield folder

    @contextmanager
    def plain_folder(self, loader: str | None = None, *, is_editable: bool = False) -> Iterator[Path]:
        """Yield a folder from which any library loads the model that `load` gives, as a checkpoint of plain floats.

        That is the model's own folder if it can be. Otherwise, and whenever it `is_editable`, it is a temporary one.
        Most files there are links, so a caller that edits one must remove it first.
        """
        with self._folder(partial(self._save_weights, loader=loader), is_editable) as folder:
            yield folder

    @contextmanager
    def reference_folder(self, loader: str | None = None, *, is_editable: bool = False) -> Iterator[Path]:
        """Yield a `plain_folder` for a library in this process. If `load` has mapped the weights, it gets those."""
        if self._mapped is None:
            with self.plain_folder(loader, is_editable=is_editable) as folder:
                yield folder
            return
        with (
            self._folder(self._mapped.config.save_pretrained, is_editable) as folder,
            huggingface.supplying_weights(folder, self._mapped.weights),
        ):
            yield folder
