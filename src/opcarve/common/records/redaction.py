"""Takes out of a manifest what is private to the machine that built it, and to the user's inputs."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

NOT_COMPARED = "a sample, which the build's summary named"
"""What stands in a manifest for each sample that verification skipped."""
_FOLDERS = re.compile(r"""(?<![^\s(\['"=])/(?!\s)(?:(?:(?!:\d)[^/\n])*[^/\s]/)+""")
"""The folders of an absolute path within a sentence. Their names may have spaces, and end before a line number."""


def model_name(label: str) -> str:
    """Return a model's name as the user gave it, without the folders of a path that is absolute or has `..`."""
    scheme = "hf:" if label.startswith("hf:") else ""
    path = PurePath(label.removeprefix(scheme))
    if path.is_absolute() or ".." in path.parts:
        return scheme + path.name
    return label


def without_folders(value: Any) -> Any:
    """Return a JSON value with every `file` field, and every absolute path within a text, cut to its last part."""
    if isinstance(value, Mapping):
        return {
            key: PurePath(member).name if key == "file" and member else without_folders(member)
            for key, member in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_folders(member) for member in value]
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def redacted(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return a manifest without folders in its paths, or reasons for skipped samples, which may quote the samples."""
    public = dict(manifest)
    if "model" in public:
        public["model"] = model_name(public["model"])
    for key in ("kernels", "holes", "verification"):
        if key in public:
            public[key] = without_folders(public[key])
    verification = public.get("verification")
    if verification and verification.get("skipped"):
        verification["skipped"] = [NOT_COMPARED] * len(verification["skipped"])
    return public
