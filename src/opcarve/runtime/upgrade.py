"""Upgrades the files that earlier releases stored, as they are read, so that all other code sees one form of each.

A reader parses its file and hands the result to a function here. Nothing is written back. The checksums, snapshots and
operator lists have had one format so far, so their readers need only `check_format`.

A library cannot be upgraded, since it is machine code. `old_libraries` makes up for what the old ones lack.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..common.records import manifest as manifest_file
from ..common.records import task as task_file
from ..errors import InputError
from .arrays import Array
from .seeded_inputs import SeededInput

_LONGEST_QUOTED_FORMAT = 20


def check_format(path: str | os.PathLike[str], stored_format: object, newest_format: int) -> None:
    """Refuse a file whose format number is not one from 1 to `newest_format`."""
    if stored_format not in range(1, newest_format + 1):
        quoted = repr(stored_format)[:_LONGEST_QUOTED_FORMAT]
        raise InputError(f"{path} has format {quoted}, which this release does not read; upgrade opcarve")


def upgrade_manifest(manifest: dict[str, Any], path: os.PathLike[str], host: str) -> dict[str, Any]:
    """Return a manifest with the fields that earlier releases left out. One that names no target is for `host`.

    The formats of manifest.json only ever added fields, so nothing else differs. The number stays as it was stored.
    """
    check_format(path, manifest.get("format"), manifest_file.FORMAT)
    defaults = {"target": host, "cpu_was_given": False, "allow_holes": False, "checks_weights": False}
    return defaults | {"weights_checksum": ""} | manifest


def upgrade_task_settings(document: dict[str, Any], path: os.PathLike[str]) -> dict[str, Any]:
    """Return the settings of a parsed task.json in their present form."""
    check_format(path, document["format"], task_file.FORMAT)
    settings: dict[str, Any] = document["settings"]
    if document["format"] == 1 and "defaults" in settings:
        # Format 1 stored a limit of 20 new tokens for a model that states no limit.
        if not settings.pop("states_length"):
            settings["defaults"]["max_new_tokens"] = -1
        if settings["chat"]:
            settings["chat"]["control_tokens"] = None
    if settings.get("chat") and "reply_format" not in settings["chat"]:
        refusal = "the folder is from a release that did not parse tool calls; build it again"
        settings["chat"] |= {"reply_format": None, "tools_refusal": refusal}
    if "activation" in settings and "ranking" not in settings:
        settings["ranking"] = {"refusal": "the folder is from a release that did not verify ranking; build it again"}
    if "whisper" in settings:
        settings["whisper"].setdefault("max_length", None)
    return settings


@dataclass(frozen=True)
class LiteralInput:
    """An input that format 1 of answers.npz holds element by element. It is used as a `SeededInput` is."""

    elements: Array

    def array(self) -> Array:
        """Return a fresh copy, which the model may write to."""
        return self.elements.copy()


StoredInput = SeededInput | LiteralInput


def upgrade_stored_input(stored: Any, stored_format: int, members: Mapping[str, Array]) -> StoredInput:
    """Return the input that the index of answers.npz describes. In format 1 it names one of the archive's `members`."""
    if stored_format == 1:
        return LiteralInput(members[stored])
    return SeededInput(**stored)


def upgrade_compiler_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return one compiler's part of a saved metrics file, with the fields that earlier releases left out."""
    return {"shared_code": {}, "weights": []} | metrics
