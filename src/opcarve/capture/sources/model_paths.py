"""Where a task's model lay when it was built. The build holds no absolute path, so this user's cache does."""

import os
from collections.abc import Mapping
from typing import Any

from opcarve.common.cache import Cache, digest
from opcarve.common.files import user_path
from opcarve.errors import InputError

_SECTION = "models"


def remember_model(identity: str, label: str) -> None:
    """`identity` is the build's, and `label` the model's folder as the user named it."""
    Cache(_SECTION).put(digest(identity), os.fspath(user_path(label.removeprefix("hf:")).resolve()))


def model_of(manifest: Mapping[str, Any]) -> str:
    """The model of a build with a task, as `build` would take it."""
    remembered, named = Cache(_SECTION).get(digest(manifest["identity"])), str(manifest["model"])
    if remembered and user_path(remembered).is_dir():
        return str(remembered)
    if named.startswith("hf:") or user_path(named).is_dir():
        return named
    raise InputError(f"the build's model, {named}, is not found; run this in the folder that holds it")
