"""This module remembers the folder of a task's model in the user's cache, since a build holds no absolute path."""

import os
from collections.abc import Mapping
from typing import Any

from opcarve.common.cache import Cache, digest
from opcarve.common.paths import user_path
from opcarve.errors import InputError

_SECTION = "models"


def remember_model(identity: str, label: str) -> None:
    """Record that the build with this `identity` came from the folder that the user named as `label`."""
    Cache(_SECTION).put(digest(identity), os.fspath(user_path(label.removeprefix("hf:")).resolve()))


def model_of(manifest: Mapping[str, Any]) -> str:
    """Return the model of a build with a task, as `build` would take it."""
    remembered = Cache(_SECTION).get(digest(manifest["identity"]))
    named = str(manifest["model"])
    if remembered and user_path(remembered).is_dir():
        return str(remembered)
    if named.startswith("hf:") or user_path(named).is_dir():
        return named
    raise InputError(f"the build's model, {named}, is not found; run this in the folder that holds it")
