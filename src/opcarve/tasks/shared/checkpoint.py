"""A Hugging Face model's files. Its settings are fetched first, and its weights only once a task has been chosen."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from opcarve.capture.sources import hub, huggingface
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

    def __init__(self, model: object, ignore: Iterable[str] = ()) -> None:
        self.label = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
        """The model as the user named it."""
        self.audit = Audit(self.label, ignore)
        self.location = os.fspath(user_path(self.label.removeprefix("hf:")))
        """The model's name on the hub, or its folder."""
        self._is_local = os.path.isdir(self.location)  # noqa: PTH112 - Path.is_dir raises on a long name.
        if not (self._is_local or self.label.startswith("hf:")):
            raise InputError(
                "--task needs a Hugging Face model, whose files say how to prepare its inputs; "
                "give hf:ID, or a folder written by save_pretrained"
            )
        extras.require("hf", "a Hugging Face model")
        self.folder = Path(self.location)
        """The local folder of its files. For a model of the hub, it has only those that have been fetched."""
        if not self._is_local:
            hub.commit_of(self.location)  # Not quietly: it warns when it falls back on the cache.
            with huggingface.quiet_transformers():
                self.folder = hub.download_processors(self.location)
        self._ignorable_keys: dict[str, list[str]] = {}

    def has_file(self, name: str) -> bool:
        """Return whether the model has this file, fetched or not."""
        if (self.folder / name).is_file():
            return True
        with huggingface.quiet_transformers():
            return not self._is_local and hub.has_file(self.location, name)

    def fetch(self, name: str) -> Path:
        """Download one more file if the model has it, and return its path in any case."""
        if not (self.folder / name).is_file() and self.has_file(name):
            with huggingface.quiet_transformers():
                hub.download_files(self.location, [name])
        return self.folder / name

    def read_json(self, name: str, default: Any = None) -> Any:
        """Return the content of one of the model's JSON files, or `default` if it has no such file."""
        path = self.fetch(name)
        try:
            content = json.loads(path.read_text(encoding="utf-8"))  # As the references read it.
        except FileNotFoundError:
            return default
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"cannot read {name} of {self.label}: {cause_of(error)}; correct it") from error
        kind = list if name == "modules.json" else dict
        if not isinstance(content, kind):
            raise InputError(f"{name} of {self.label} holds no {kind.__name__} of settings; correct it")
        return content

    def note_unhonoured_key(self, file: str, key: str, value: Any) -> None:
        """Note a key of a JSON file that is not honoured. If it is ignored, `reference_folder` leaves it out."""
        self.audit.note_unhonoured_value(key, value, file)
        self._ignorable_keys.setdefault(file, []).append(key)

    @contextmanager
    def reference_folder(self) -> Iterator[str]:
        """Yield the folder to load the reference from: the model's own, or a view without what the user ignores."""
        self.audit.raise_if_refused()
        if not self._ignorable_keys and _ADAPTER not in self.audit.ignored:
            yield str(self.folder)
            return
        with tempfile.TemporaryDirectory(prefix="opcarve-") as scratch:
            view = shutil.copytree(self.folder.absolute(), Path(scratch, "model"), copy_function=os.symlink)
            if _ADAPTER in self.audit.ignored:
                (view / hub.ADAPTER_CONFIG).unlink()
            for file, keys in self._ignorable_keys.items():
                kept = {key: value for key, value in self.read_json(file).items() if key not in keys}
                (view / file).unlink()
                (view / file).write_text(json.dumps(kept), encoding="utf-8")
            yield str(view)

    def load(self, loader: str, **options: Any) -> Any:
        """Return what transformers' class called `loader`, such as AutoTokenizer, loads from the files."""
        import transformers

        try:
            with huggingface.quiet_transformers():
                return getattr(transformers, loader).from_pretrained(self.folder, trust_remote_code=False, **options)
        except Exception as error:
            remedy = "correct its files, or save it beside the model"
            if isinstance(error, ImportError):
                remedy = "install the package that it needs"
            raise InputError(f"cannot load the {loader} of {self.label}: {cause_of(error)}; {remedy}") from error

    @cached_property
    def config(self) -> Any:
        """The model's config.json, as transformers loads it."""
        return huggingface.load_config(self.location, str(self.folder))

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
        if huggingface.has_unapplied_adapter(self.folder):
            self.audit.note_unhonoured(
                _ADAPTER, f"the adapter in {hub.ADAPTER_CONFIG}, which needs `pip install peft`,"
            )
        if method := huggingface.unknown_quantisation(self.config):
            description = f"quantization_config with the method {method!r}, which transformers does not know,"
            self.audit.note_unhonoured("quantization_config", description)
        if not self._is_local:  # A refusal that is already certain does not wait for a download.
            self.audit.raise_if_refused()
        log.info("loading %s", self.location)
        folder = huggingface.weights_folder(self.location)
        loaded = huggingface.load_model(self.location, folder, loader)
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
