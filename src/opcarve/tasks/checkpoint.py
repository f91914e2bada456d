"""A Hugging Face model's files. Its settings are fetched first, and its weights only once a task has been chosen."""

import json
import logging
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from opcarve import extras
from opcarve.capture import hub, huggingface
from opcarve.errors import InputError, cause_of
from opcarve.files import user_path
from opcarve.tasks.audit import Audit

log = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, model: object, ignore: Iterable[str] = ()) -> None:
        self.label = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
        """The model as the user named it."""
        self.audit = Audit(self.label, ignore)
        self.location = os.fspath(user_path(self.label.removeprefix("hf:")))
        self._is_local = os.path.isdir(self.location)  # noqa: PTH112 - Path.is_dir raises on a long name.
        if not (Path(self.location, "config.json").is_file() if self._is_local else self.label.startswith("hf:")):
            raise InputError(
                "--task needs a Hugging Face model, whose files say how to prepare its inputs; "
                "give hf:ID, or a folder written by save_pretrained"
            )
        extras.require("hf", "a Hugging Face model")
        self.folder = Path(self.location)
        if not self._is_local:
            hub.commit_of(self.location)  # Not quietly: it warns when it falls back on the cache.
            with huggingface.quiet_transformers():
                self.folder = hub.download_processors(self.location)
        self.untrained: dict[str, torch.Tensor] = {}
        """The loaded weights that the checkpoint lacked."""

    def read_json(self, name: str, default: Any = None) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return default
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"cannot read {name} of {self.label}: {cause_of(error)}; correct it") from error

    def fetch(self, name: str) -> Path:
        """Where one more file of the model is, if it has that file."""
        if not self._is_local:
            with huggingface.quiet_transformers():
                hub.download_files(self.location, [name])
        return self.folder / name

    def load(self, loader: str, **options: Any) -> Any:
        """What the class of transformers that is called `loader` loads from the files."""
        import transformers

        try:
            with huggingface.quiet_transformers():
                return getattr(transformers, loader).from_pretrained(self.folder, trust_remote_code=False, **options)
        except Exception as error:
            raise InputError(
                f"cannot load the {loader} of {self.label}: {cause_of(error)}; save it beside the model"
            ) from error

    @cached_property
    def config(self) -> Any:
        return huggingface.load_config(self.location, str(self.folder))

    def classes_for(self, auto_class: str) -> tuple[Any, ...]:
        """The classes that one such as `AutoModelForCTC` has for this kind of model."""
        import transformers

        with huggingface.quiet_transformers():
            found = getattr(transformers, auto_class)._model_mapping.get(type(self.config), ())
        return found if isinstance(found, tuple) else (found,)

    def was_saved_as(self, *auto_classes: str) -> bool:
        """Whether one of these gives the class that the weights were saved from."""
        saved = self.config.architectures or ()
        return any(each.__name__ in saved for auto_class in auto_classes for each in self.classes_for(auto_class))

    def model(self, loader: str | None = None) -> Any:
        """The model in float32: as the class that it was saved from, or as the class called `loader`."""
        self.audit.settle()
        log.info("loading %s", self.location)
        model, missing = huggingface.load_model(self.location, huggingface.weights_folder(self.location), loader)
        self.untrained |= {name: weight for name, weight in model.named_parameters() if name in missing}
        return model.eval()

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.load("AutoTokenizer")
        if tokenizer.vocab_size <= len(set(tokenizer.all_special_ids)):  # Without its files, a tokenizer is made empty.
            raise InputError(f"{self.label} has no tokenizer; save it beside the model")
        return tokenizer

    def require_portable_tokenizer(self) -> None:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError(
                f"the {type(self.tokenizer).__name__} of {self.label} is written in Python, so it cannot run without "
                "transformers; save a tokenizer.json beside the model, or build without --task"
            )

    def tokenizer_file(self) -> bytes:
        """tokenizer.json as transformers has loaded it, which may differ from the file, without cutting or padding."""
        from tokenizers import Tokenizer

        self.require_portable_tokenizer()
        copy = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        copy.no_truncation()
        copy.no_padding()
        return str(copy.to_str()).encode()
