"""A model on the Hugging Face hub as a folder in Hugging Face's cache, which also serves when there is no network."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from opcarve.errors import InputError, first_line

_SETTINGS = ("config.json", "generation_config.json", "preprocessor_config.json")
_WEIGHTS = (("model.safetensors*", "model-*.safetensors"), ("pytorch_model.bin*", "pytorch_model-*.bin"))
"""Patterns for each form of the weights, whole or in shards with an index, in the order that transformers prefers."""
_PROCESSORS = (
    *("*config.json", "tokenizer*", "*tokens*.json", "vocab*", "merges.txt", "*.model", "normalizer.json"),
    *("modules.json", "config_sentence_transformers.json", "chat_template.*"),
)


@contextmanager
def _explained(model: str) -> Iterator[None]:
    from huggingface_hub.errors import RevisionResolutionError

    folder = "or give a folder written by save_pretrained"
    try:
        yield
    except RevisionResolutionError as error:
        cause = f"the hub cannot be reached ({first_line(error.__cause__ or error)})"
        raise InputError(
            f"{model} is not in Hugging Face's cache, and {cause}; connect to the network, {folder}"
        ) from error
    except Exception as error:
        raise InputError(
            f"cannot fetch the Hugging Face model {model}: {error}; check the name and the network, {folder}"
        ) from error


@cache
def commit_of(model: str) -> str:
    """The commit that `ID` or `ID@REVISION` names. Asked once, so that a cache's key and the weights agree."""
    from huggingface_hub import resolve_revision

    name, _, revision = model.partition("@")
    with _explained(model):
        return resolve_revision(name, revision=revision or None).resolved


def download(model: str, commit: str) -> Path:
    """The folder with the model's settings and one form of its weights.

    transformers could fetch them by name, but without a network it tries for half a minute for each optional file.
    """
    from huggingface_hub import snapshot_download

    name = model.partition("@")[0]
    for patterns in _WEIGHTS:
        with _explained(model):
            folder = Path(snapshot_download(name, revision=commit, allow_patterns=[*_SETTINGS, *patterns]))
        if any(path for pattern in patterns for path in folder.glob(pattern)):
            break
    return folder


def download_files(model: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    commit = commit_of(model)
    with _explained(model):
        return Path(snapshot_download(model.partition("@")[0], revision=commit, allow_patterns=list(patterns)))


def download_processors(model: str) -> Path:
    """The folder with the model's settings, and the files of its tokenizer, image processor or feature extractor."""
    return download_files(model, _PROCESSORS)
