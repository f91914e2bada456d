"""A manifest without what is private to the machine that built it and to the user's inputs."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

NOT_COMPARED = "a sample, which the build's summary named"
_FOLDERS = re.compile(r"""(?<![^\s(\['"=])/(?!\s)(?:(?:(?!:\d)[^/\n])*[^/\s]/)+""")
"""The folders of an absolute path within a sentence. Their names may have spaces, and end before a line number."""


def model_name(label: str) -> str:
    """A model as the user named it, less the folders of a path that is absolute or leads out of the current one."""
    scheme = "hf:" if label.startswith("hf:") else ""
    path = PurePath(label.removeprefix(scheme))
    return scheme + path.name if path.is_absolute() or ".." in path.parts else label


def without_folders(value: Any) -> Any:
    """A JSON value in whose texts every absolute path, and every `file`, is cut to its last part."""
    if isinstance(value, Mapping):
        return {
            key: PurePath(member).name if key == "file" and member else without_folders(member)
            for key, member in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_folders(member) for member in value]
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def redacted(document: Mapping[str, Any]) -> dict[str, Any]:
    """Source files keep only their names. The reason for a skipped sample goes too, since it may quote the sample."""
    public = dict(document)
    if "model" in public:
        public["model"] = model_name(public["model"])
    for key in ("kernels", "holes", "verification"):
        if key in public:
            public[key] = without_folders(public[key])
    if skipped := (public.get("verification") or {}).get("skipped"):
        public["verification"]["skipped"] = [NOT_COMPARED] * len(skipped)
    return public
