"""A Hugging Face model's files. Its settings are fetched first, and its weights only once a task has been chosen."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from opcarve.capture.sources import huggingface
from opcarve.capture.sources.model_size import SizeCheck
from opcarve.capture.sources.pretrained import Pretrained
from opcarve.capture.sources.repository import read_json
from opcarve.common import extras
from opcarve.common.paths import user_path
from opcarve.errors import InputError, cause_of, listed
from opcarve.tasks.shared.audit import Audit
from opcarve.tasks.shared.weights import needed_weights

log = logging.getLogger(__name__)

# The names by which `--ignore` knows these two.
CHAT_TEMPLATE = "chat_template"
_ADAPTER = "adapter"


class Checkpoint:
    """A checkpoint is a Hugging Face model in a folder or on the hub, with the audit of its settings."""

    def __init__(self, model: object, ignore: Iterable[str] = (), check_size: SizeCheck | None = None) -> None:
        self.label = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
        """The model as the user named it."""
        self.audit = Audit(self.label, ignore)
        self.location = os.fspath(user_path(self.label.removeprefix("hf:")))
        """The model's name on the hub, or its folder."""
        is_folder = os.path.isdir(self.location)  # noqa: PTH112 - Path.is_dir raises on a long name.
        if not (is_folder or self.label.startswith("hf:")):
            raise InputError(
                "--task needs a Hugging Face model, whose files say how to prepare its inputs; "
                "give hf:ID, or a folder written by save_pretrained"
            )
        extras.require("hf", "a Hugging Face model")
        self.pretrained = Pretrained(self.location, with_adapter=not self.audit.ignores(_ADAPTER))
        """The model's files, and the loader of its weights."""
        self.pretrained.fetch_processors()
        self._check_size = check_size
        self._ignorable_keys: dict[str, list[str]] = {}
        self._loader: str | None = None
        """The class that the task loaded the weights as."""

    def has_file(self, name: str) -> bool:
        """Return whether the model has this file, fetched or not."""
        return self.pretrained.has_file(name)

    def fetch(self, name: str) -> Path:
        """Download one more file if the model has it, and return its path in any case."""
        return self.pretrained.fetch(name)

    def read_json(self, name: str, default: Any = None) -> Any:
        """Return the content of one of the model's JSON files, or `default` if it has no such file."""
        content = read_json(self.fetch(name), f"{name} of {self.label}", list if name == "modules.json" else dict)
        return default if content is None else content

    def note_unhonoured_key(self, file: str, key: str, value: Any) -> None:
        """Note a key of a JSON file that is not honoured. If it is ignored, `reference_folder` leaves it out."""
        self.audit.note_unhonoured_value(key, value, file)
        self._ignorable_keys.setdefault(file, []).append(key)

    @contextmanager
    def reference_folder(self) -> Iterator[str]:
        """Yield the folder to load the reference from. It has plain weights, and nothing that the user ignores."""
        self.audit.raise_if_refused()
        with self.pretrained.reference_folder(self._loader, is_editable=bool(self._ignorable_keys)) as view:
            for file, keys in self._ignorable_keys.items():
                kept = {key: value for key, value in self.read_json(file).items() if key not in keys}
                (view / file).unlink()
                (view / file).write_text(json.dumps(kept), encoding="utf-8")
            yield str(view)

    def load(self, loader: str, **options: Any) -> Any:
        """Return what transformers' class called `loader`, such as AutoTokenizer, loads from the files."""
        import transformers

        folder = self.pretrained.folder_for(loader)
        try:
            with huggingface.quiet_transformers():
                return getattr(transformers, loader).from_pretrained(folder, trust_remote_code=False, **options)
        except Exception as error:
            remedy = "correct its files, or save it beside the model"
            if isinstance(error, ImportError):
                remedy = "install the package that it needs"
            raise InputError(f"cannot load the {loader} of {self.label}: {cause_of(error)}; {remedy}") from error

    @cached_property
    def config(self) -> Any:
        """The model's config.json, as transformers loads it and as an adapter changes it."""
        return self.pretrained.load_config()

    def classes_for(self, auto_class: str) -> tuple[Any, ...]:
        """Return the model classes that an auto class, such as AutoModelForCTC, has for this kind of model."""
        import transformers

        with huggingface.quiet_transformers():
            classes = getattr(transformers, auto_class)._model_mapping.get(type(self.config), ())
        return classes if isinstance(classes, tuple) else (classes,)

    @cached_property
    def saved_class(self) -> Any:
        """The class that the weights were saved from, or None if the config names none that transformers has."""
        import transformers

        with huggingface.quiet_transformers():
            named = (getattr(transformers, name, None) for name in self.config.architectures or ())
            return next(filter(None, named), None)

    def was_saved_as(self, *auto_classes: str) -> bool:
        """Return whether one of the auto classes gives the class that the weights were saved from.

        A name that transformers no longer has, such as LLaMAForCausalLM, counts by its head.
        """
        offered = [model_class.__name__ for auto_class in auto_classes for model_class in self.classes_for(auto_class)]
        saved = self.config.architectures or ()
        if self.saved_class is not None:
            return any(name in saved for name in offered)
        saved_heads = tuple("For" + name.rpartition("For")[2] for name in saved if "For" in name)
        return any(name.endswith(saved_heads) for name in offered)

    def load_weights(self, loader: str | None = None) -> huggingface.Loaded:
        """Load the model, and note in the audit whatever in its weights would keep it from giving its answers."""
        if self.pretrained.has_adapter and self.audit.ignores(_ADAPTER):
            self.audit.note_unhonoured(_ADAPTER, "the adapter")
        for name, description in self.pretrained.unhonoured_settings().items():
            self.audit.note_unhonoured(name, description)
        if not self.pretrained.is_local:  # A refusal that is already certain does not wait for a download.
            self.audit.raise_if_refused()
        log.info("loading %s", self.location)
        self._loader = loader
        loaded = self.pretrained.load(loader, mapped=True, check_size=self._check_size)
        folder = str(self.pretrained.folder_for("AutoImageProcessor"))
        if lacking := needed_weights(loaded.model.eval(), loaded.missing, folder):
            self.audit.note_obstacle(
                f"the checkpoint lacks {listed(lacking)} of {type(loaded.model).__name__}, so answers would be random",
                "give a checkpoint that was trained for this task",
            )
        return loaded

    def load_model(self, loader: str | None = None) -> Any:
        """Return the model in float32: as the class that it was saved from, or as the class called `loader`.

        Every cause for refusal that has been noted is raised here, with those that the weights give.
        """
        model = self.load_weights(loader).model
        self.audit.raise_if_refused()
        return model

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        tokenizer = self.load("AutoTokenizer")
        if tokenizer.vocab_size <= len(set(tokenizer.all_special_ids)):  # Without its files, a tokenizer is made empty.
            raise InputError(f"{self.label} has no tokenizer; save it beside the model")
        return tokenizer

    def require_portable_tokenizer(self) -> None:
        """Refuse a tokenizer that the library `tokenizers` cannot run by itself."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError(
                f"the {type(self.tokenizer).__name__} of {self.label} is written in Python, so it cannot run without "
                "transformers; save a tokenizer.json beside the model, or build without --task"
            )

    def tokenizer_file(self) -> bytes:
        """Return the build's tokenizer.json, which neither truncates nor pads.

        It is the tokenizer as transformers has loaded it, which may differ from the model's file.
        """
        from tokenizers import Tokenizer

        self.require_portable_tokenizer()
        copy = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        copy.no_truncation()
        copy.no_padding()
        return str(copy.to_str()).encode()
