"""This module remembers the folder of a task's model in the user's cache, since a build holds no absolute path."""

import os
from collections.abc import Mapping
from typing import Any

from opcarve.common.cache import Cache, digest
from opcarve.common.paths import user_path
from opcarve.errors import InputError

_SECTION = "models"


def _key(manifest: Mapping[str, Any]) -> str:
    """Fine-tunes of one model share an identity. That of an old build, which has no such checksum, is its own."""
    return digest(manifest["identity"] + manifest["weights_checksum"])


def remember_model(manifest: Mapping[str, Any], label: str) -> None:
    """Record that the build with this manifest came from the folder that the user named as `label`."""
    Cache(_SECTION).put(_key(manifest), os.fspath(user_path(label.removeprefix("hf:")).resolve()))


def model_of(manifest: Mapping[str, Any]) -> str:
    """Return the model of a build with a task, as `build` would take it."""
    remembered = Cache(_SECTION).get(_key(manifest))
    named = str(manifest["model"])
    if remembered and user_path(remembered).is_dir():
        return str(remembered)
    if named.startswith("hf:") or user_path(named).is_dir():
        return named
    raise InputError(f"the build's model, {named}, is not found; run this in the folder that holds it")
