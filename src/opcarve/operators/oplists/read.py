"""Reads an operator list of any format, which it tells by the content, whatever the file is called."""

import logging
import os
import re

from opcarve.errors import InputError
from opcarve.operators.oplists import flat, ort_config, selective_yaml
from opcarve.operators.oplists.lists import OpList, read_stamp
from opcarve.operators.oplists.safe_yaml import load_yaml
from opcarve.operators.oplists.text import read_text

log = logging.getLogger(__name__)

_MAX_MEBIBYTES = 8
_CONTENT_LINE = re.compile(r"^[ \t]*(?!#|---|%)(\S.*)", re.MULTILINE)
"""It matches a line that is neither blank, nor a comment, nor one of YAML's directives."""
_CMAKE_ENTRY = re.compile(r"- +op *:\s")
_YAML_MAPPING = re.compile(r"""[{?&]|!!|["']?[\w ]+["']?:(?:\s|$)""")


def _is_ort_config(first_line: str, text: str, path: str) -> bool:
    if not first_line:  # The config for a model without operators has only its stamp.
        return read_stamp(text.split("\n"), path) is not None
    return first_line.startswith("!") or ort_config.LINE.match(first_line) is not None


def parse_list(text: str, path: str) -> OpList:
    """Return the list in the text, in the format that its first line of content shows. `path` is for the messages."""
    if len(text) > _MAX_MEBIBYTES << 20:
        raise InputError(f"{path} is past the limit of {_MAX_MEBIBYTES} MiB for an operator list; check the file")
    content = _CONTENT_LINE.search(text)
    first_line = content[1] if content else ""
    if _CMAKE_ENTRY.match(first_line):
        return selective_yaml.read_for_cmake(load_yaml(text, path))
    if first_line.startswith("[") or _YAML_MAPPING.match(first_line):
        file = load_yaml(text, path)
        if isinstance(file.document, dict):
            if "kind" in file.document or "format" in file.document:
                raise InputError(f"{path} is a saved result, not an operator list; give what `opcarve select -o` wrote")
            return selective_yaml.read(file)
    elif _is_ort_config(first_line, text, path):
        return ort_config.read(text, path)
    return flat.read(text, path)


def read_list(path: str | os.PathLike[str]) -> OpList:
    """Read the list in a file, and log its warnings."""
    oplist = parse_list(read_text(path), os.fspath(path))
    for warning in oplist.warnings:
        log.warning("%s", warning)
    return oplist
