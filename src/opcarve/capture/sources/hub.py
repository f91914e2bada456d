"""This module fetches a model from the Hugging Face hub into its cache, which also serves when there is no network.

transformers could fetch the files by name, but without a network it tries for half a minute for each optional one.
A `model` is `ID` or `ID@REVISION`.
"""

import glob
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from opcarve.common.paths import user_path
from opcarve.errors import InputError, first_line

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
SETTINGS = ("config.json", "generation_config.json", "preprocessor_config.json", ADAPTER_CONFIG)
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
"""Both lists of weights are in the order that transformers prefers."""
_PROCESSOR_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".spm", ".codes")
_TEMPLATE_FOLDER = "additional_chat_templates"


def is_model_folder(folder: Path) -> bool:
    """Return whether a folder has the settings of a Hugging Face model, or of an adapter for one."""
    return (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file()


def _repository(model: str) -> str:
    return model.partition("@")[0]


@contextmanager
def _explained(model: str) -> Iterator[None]:
    """Turn a failure to fetch the model into one message with a remedy."""
    from huggingface_hub.errors import RevisionResolutionError

    alternative = "or give a folder written by save_pretrained"
    try:
        yield
    except InputError:
        raise
    except RevisionResolutionError as error:
        cause = f"the hub cannot be reached ({first_line(error.__cause__ or error)})"
        raise InputError(
            f"{model} is not in Hugging Face's cache, and {cause}; connect to the network, {alternative}"
        ) from error
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = "check the name and the network"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            remedy = "check the name, and if the model is gated or private, get access and run `hf auth login`"
        elif status == HTTPStatus.TOO_MANY_REQUESTS:
            remedy = "the hub has had too many requests, so try again later"
        raise InputError(f"cannot fetch the Hugging Face model {model}: {error}; {remedy}, {alternative}") from error


@cache
def commit_of(model: str) -> str:
    """Return the commit that a model names. The hub is asked once, so that a cache's key and the weights agree."""
    from huggingface_hub import resolve_revision
    from huggingface_hub.errors import HfHubHTTPError, RevisionResolutionError

    name, _, revision = model.partition("@")
    with _explained(model):
        try:
            return resolve_revision(name, revision=revision or None).resolved
        except HfHubHTTPError as refusal:
            status = refusal.response.status_code
            if status == HTTPStatus.NOT_FOUND:
                raise
            try:
                commit = resolve_revision(name, revision=revision or None, local_files_only=True).resolved
            except RevisionResolutionError:
                raise refusal from None
            log.warning("the hub answers %d for %s, so the cached commit %s is used", status, name, commit)
            return commit


def commit_of_label(label: str) -> str | None:
    """Return the commit of a model that the user named as `hf:ID`, or None if it did not come from the hub."""
    location = label.removeprefix("hf:")
    is_folder = os.path.isdir(user_path(location))  # noqa: PTH112 - Path.is_dir raises on a long name.
    return commit_of(location) if label.startswith("hf:") and not is_folder else None


def _cached_listing(model: str) -> dict[str, int] | None:
    """Return the size of each of the model's files, by its path."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return {file.path: file.size for file in get_cached_repo_tree(_repository(model), revision=commit_of(model))}
    except CachedRepoTreeNotFoundError:
        return None


@cache
def _is_reachable(model: str) -> bool:
    """Return whether the hub answers at all, asking it by a request that is not retried."""
    from huggingface_hub import constants, model_info
    from huggingface_hub.errors import HfHubHTTPError

    try:
        model_info(_repository(model), revision=commit_of(model), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # The errors of a failed connection are those of whichever HTTP client it uses.
        return isinstance(error, HfHubHTTPError)
    return True


def _is_only_in_cache(model: str) -> bool:
    """Return whether a model must come from a cache that has no listing of it, as one filled by transformers has not.

    Every download would first ask for the listing, and retry for 23 seconds before it fell back on the cache.
    """
    from huggingface_hub import try_to_load_from_cache

    cached = (try_to_load_from_cache(_repository(model), name, revision=commit_of(model)) for name in SETTINGS)
    return any(isinstance(path, str) for path in cached) and _cached_listing(model) is None and not _is_reachable(model)


def download_files(model: str, names: Sequence[str]) -> Path:
    """Download those of `names` that the model has, and return its folder."""
    from huggingface_hub import snapshot_download

    with _explained(model):
        folder = snapshot_download(
            _repository(model),
            revision=commit_of(model),
            allow_patterns=[glob.escape(name) for name in names],
            local_files_only=_is_only_in_cache(model),
        )
    return Path(folder)


def listing(model: str) -> dict[str, int] | None:
    """Return the size of every file by its path, or None if the hub cannot be asked and the cache has no listing."""
    download_files(model, ["config.json"])  # Any download leaves the listing in the cache.
    return _cached_listing(model)


def has_file(model: str, name: str) -> bool:
    """Return whether the model has a file, or raise InputError if neither the hub nor the cache can say."""
    from huggingface_hub import try_to_load_from_cache

    if (files := listing(model)) is not None:
        return name in files
    # This gives a path, a mark that the hub once said that there is no such file, or None.
    cached = try_to_load_from_cache(_repository(model), name, revision=commit_of(model))
    if cached is None:
        raise InputError(
            f"the hub cannot be asked, and Hugging Face's cache does not say whether {model} has {name}, which would "
            "change its answers; run this once with the network, or give a folder written by save_pretrained"
        )
    return isinstance(cached, str)


def download_processors(model: str) -> Path:
    """Download a model's settings and its tokenizer, image processor or feature extractor, and return its folder."""
    paths = map(PurePosixPath, listing(model) or ())
    wanted = [
        str(path)
        for path in paths
        if str(path.parent) in (".", _TEMPLATE_FOLDER)
        and (path.suffix in _PROCESSOR_SUFFIXES or path.name.startswith(("tokenizer", "vocab")))
    ]
    return download_files(model, wanted)


def _weight_files(model: str) -> list[str]:
    """Return the files of one form of a model's weights, whole or in shards, and of its adapter's."""
    files = listing(model) or {}
    folder = download_files(model, SETTINGS)
    names = []
    with _explained(model):
        config = json.loads((folder / "config.json").read_bytes()) if "config.json" in files else {}
        for forms in ((config.get("transformers_weights"), *WEIGHTS), ADAPTER_WEIGHTS):
            if name := next((form for form in forms if form in files), None):
                names.append(name)
                if name.endswith(".index.json"):
                    download_files(model, [name])
                    names += sorted(set(json.loads((folder / name).read_bytes())["weight_map"].values()))
    return names


def bytes_to_download(model: str) -> int:
    """Return how much `download` would add to the cache. That may hold part of a file, or another commit's copy."""
    sizes, folder = listing(model) or {}, download_files(model, SETTINGS)
    blobs = {}
    for blob in folder.parent.parent.glob("blobs/*"):
        with suppress(OSError):
            blobs[blob] = blob.stat().st_size
    lacking = (sizes.get(name, 0) for name in _weight_files(model) if not (folder / name).is_file())
    begun = sum(size for blob, size in blobs.items() if blob.suffix == ".incomplete")
    return max(0, sum(size for size in lacking if size not in blobs.values()) - begun)


def download(model: str) -> Path:
    """Download a model's settings and one form of its weights, whole or in shards, and return its folder."""
    return download_files(model, [*SETTINGS, *_weight_files(model)])
