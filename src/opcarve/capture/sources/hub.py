"""A model on the Hugging Face hub as a folder in Hugging Face's cache, which also serves when there is no network.

transformers could fetch the files by name, but without a network it tries for half a minute for each optional one.
"""

import glob
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath

from opcarve.common.files import user_path
from opcarve.errors import InputError, first_line

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
_SETTINGS = ("config.json", "generation_config.json", "preprocessor_config.json", ADAPTER_CONFIG)
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
"""Each list is in the order that transformers prefers."""
_PROCESSOR_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".spm", ".codes")
_TEMPLATE_FOLDER = "additional_chat_templates"
_NOT_FOUND = 404


@contextmanager
def _explained(model: str) -> Iterator[None]:
    from huggingface_hub.errors import RevisionResolutionError

    folder = "or give a folder written by save_pretrained"
    try:
        yield
    except InputError:
        raise
    except RevisionResolutionError as error:
        cause = f"the hub cannot be reached ({first_line(error.__cause__ or error)})"
        raise InputError(
            f"{model} is not in Hugging Face's cache, and {cause}; connect to the network, {folder}"
        ) from error
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = "check the name and the network"
        if status in (401, 403):
            remedy = "check the name, and if the model is gated or private, get access and run `hf auth login`"
        elif status == 429:
            remedy = "the hub has had too many requests, so try again later"
        raise InputError(f"cannot fetch the Hugging Face model {model}: {error}; {remedy}, {folder}") from error


@cache
def commit_of(model: str) -> str:
    """The commit that `ID` or `ID@REVISION` names. Asked once, so that a cache's key and the weights agree."""
    from huggingface_hub import resolve_revision
    from huggingface_hub.errors import HfHubHTTPError, RevisionResolutionError

    name, _, revision = model.partition("@")
    with _explained(model):
        try:
            return resolve_revision(name, revision=revision or None).resolved
        except HfHubHTTPError as refusal:
            if (status := refusal.response.status_code) == _NOT_FOUND:
                raise
            try:
                commit = resolve_revision(name, revision=revision or None, local_files_only=True).resolved
            except RevisionResolutionError:
                raise refusal from None
            log.warning("the hub answers %d for %s, so the cached commit %s is used", status, name, commit)
            return commit


def commit_of_label(label: str) -> str | None:
    """The commit of a model that the user named as `hf:ID`, or None if it did not come from the hub."""
    location = label.removeprefix("hf:")
    is_folder = os.path.isdir(user_path(location))  # noqa: PTH112 - Path.is_dir raises on a long name.
    return commit_of(location) if label.startswith("hf:") and not is_folder else None


def download_files(model: str, names: Sequence[str]) -> Path:
    """The model's folder, which then holds those of `names` that the model has."""
    from huggingface_hub import snapshot_download

    commit, patterns = commit_of(model), [glob.escape(name) for name in names]
    with _explained(model):
        return Path(snapshot_download(model.partition("@")[0], revision=commit, allow_patterns=patterns))


def listing(model: str) -> list[str] | None:
    """Every file of the model, as the hub lists them. None if the hub cannot be asked and the cache has no list."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    download_files(model, ["config.json"])  # Any download leaves the list in the cache.
    try:
        return [file.path for file in get_cached_repo_tree(model.partition("@")[0], revision=commit_of(model))]
    except CachedRepoTreeNotFoundError:
        return None


def has_file(model: str, name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if (files := listing(model)) is not None:
        return name in files
    # This gives a path, a mark that the hub once said that there is no such file, or None.
    if (cached := try_to_load_from_cache(model.partition("@")[0], name, revision=commit_of(model))) is None:
        raise InputError(
            f"the hub cannot be asked, and Hugging Face's cache does not say whether {model} has {name}, which would "
            "change its answers; run this once with the network, or give a folder written by save_pretrained"
        )
    return isinstance(cached, str)


def download_processors(model: str) -> Path:
    """The folder with the model's settings, and the files of its tokenizer, image processor or feature extractor."""
    paths = map(PurePosixPath, listing(model) or ())
    wanted = [
        str(path)
        for path in paths
        if str(path.parent) in (".", _TEMPLATE_FOLDER)
        and (path.suffix in _PROCESSOR_SUFFIXES or path.name.startswith(("tokenizer", "vocab")))
    ]
    return download_files(model, wanted)


def download(model: str) -> Path:
    """The folder with the model's settings and one form of its weights, whole or in the shards that its index names."""
    files = listing(model) or []
    folder = download_files(model, _SETTINGS)
    with _explained(model):
        config = json.loads((folder / "config.json").read_bytes()) if "config.json" in files else {}
        for forms in ((config.get("transformers_weights"), *_WEIGHTS), _ADAPTER_WEIGHTS):
            if name := next((form for form in forms if form in files), None):
                download_files(model, [name])
                if name.endswith(".index.json"):
                    shards = json.loads((folder / name).read_bytes())["weight_map"].values()
                    download_files(model, sorted(set(shards)))
    return folder
