"""The audit of the settings of a feature extractor, an image processor, and a tokenizer that only decodes."""

import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.tasks.shared.audit import attributes_read
from opcarve.tasks.shared.checkpoint import Checkpoint

_DECODING_METHOD = re.compile(r"_?decode|_?convert_ids?_to_tokens?|convert_tokens_to_string|clean_up_tokenization")


def _only_settings(reader: type, names: set[str]) -> set[str]:
    """Return the names of attributes that are neither private nor methods of the class `reader`."""
    return {name for name in names if not name.startswith("_") and not callable(getattr(reader, name, None))}


def processor_fields(processor_class: type) -> set[str]:
    """Return the settings that the installed feature extractor or image processor reads."""
    options = getattr(getattr(processor_class, "valid_kwargs", None), "__annotations__", {})
    return _only_settings(processor_class, attributes_read(processor_class, "self") | set(options))


def decoding_fields(tokenizer_class: type) -> set[str]:
    """Return the settings that the installed tokenizer reads on the way from tokens to text."""
    members = (member for base in tokenizer_class.__mro__ for member in vars(base).items())
    sources = [inspect.getsource(method) for name, method in members if _DECODING_METHOD.fullmatch(name)]
    return _only_settings(tokenizer_class, set(re.findall(r"\bself\.(\w+)", "\n".join(sources))))


class ProcessorSettings:
    """A feature extractor or an image processor, with the settings that the model's files state for it."""

    def __init__(self, checkpoint: Checkpoint, loader: str, **options: Any) -> None:
        self._audit = checkpoint.audit
        self._loaded = checkpoint.load(loader, **options)
        self.processor_class = loaded_class = type(self._loaded)
        read = getattr(loaded_class, "get_image_processor_dict", None) or loaded_class.get_feature_extractor_dict
        with quiet_transformers():
            self.stated: Mapping[str, Any] = read(checkpoint.pretrained.folder_for(loader))[0]

    @property
    def name(self) -> str:
        """The name of the processor's class."""
        return self.processor_class.__name__

    def stated_fields(self) -> list[str]:
        """Return the names of the stated settings that the processor reads."""
        return sorted(processor_fields(self.processor_class) & self.stated.keys())

    def audit(self, known: Collection[str], neutral: Mapping[str, Any]) -> None:
        """Refuse each setting that is read and is not `known`, unless it has its value in `neutral`."""
        for name in self.stated_fields():
            if name not in known and self.stated[name] not in (None, neutral.get(name)):
                self._audit.note_unhonoured_value(name, self.stated[name], f"the settings of its {self.name}")

    def without(self, names: Collection[str]) -> Any:
        """Return the processor as transformers would load it, had the files not stated these settings."""
        if not any(name in self.stated for name in names):
            return self._loaded
        kept = {name: value for name, value in self.stated.items() if name not in names}
        with quiet_transformers():
            return self.processor_class.from_dict(kept)

    def reference(self) -> Any:
        """Return the processor without the settings that the user chose to ignore."""
        return self.without(self._audit.ignored)


def audit_decoding(checkpoint: Checkpoint, known: Collection[str]) -> None:
    """Refuse each setting that the tokenizer reads to decode and that is not `known`, or reset it if it is ignored."""
    tokenizer = checkpoint.tokenizer
    stated = checkpoint.read_json("tokenizer_config.json", {})
    for name in sorted(decoding_fields(type(tokenizer)) & stated.keys()):
        if name not in known and stated[name]:
            checkpoint.audit.note_unhonoured_value(name, stated[name], "tokenizer_config.json")
            if checkpoint.audit.ignores(name):
                setattr(tokenizer, name, None)
