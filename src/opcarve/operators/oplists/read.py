"""Tells the formats apart by their content, whatever the file is called."""

import logging
import os
import re

from opcarve.errors import InputError
from opcarve.operators.oplists import flat, ort_config, selective_yaml
from opcarve.operators.oplists.lists import OpList, read_stamp
from opcarve.operators.oplists.safe_yaml import load_yaml
from opcarve.operators.oplists.text import read_text

log = logging.getLogger(__name__)

MAX_CHARACTERS = 8 << 20

_CONTENT = re.compile(r"^[ \t]*(?!#|---|%)(\S.*)", re.MULTILINE)
_FOR_CMAKE = re.compile(r"- +op *:\s")
_YAML_MAPPING = re.compile(r"""[{?&]|!!|["']?[\w ]+["']?:(?:\s|$)""")


def parse_list(text: str, path: str) -> OpList:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is past the limit of {MAX_CHARACTERS >> 20} MiB for an operator list; check the file")
    content = _CONTENT.search(text)
    first = content[1] if content else ""
    if _FOR_CMAKE.match(first):
        return selective_yaml.read_for_cmake(*load_yaml(text, path), path)
    if first.startswith("[") or _YAML_MAPPING.match(first):
        document, lines = load_yaml(text, path)
        if isinstance(document, dict):
            if "kind" in document or "format" in document:
                raise InputError(f"{path} is a saved result, not an operator list; give what `opcarve select -o` wrote")
            return selective_yaml.read(document, lines, path)
    elif first.startswith("!") or ort_config.LINE.match(first) or (not first and read_stamp(text.split("\n"), path)):
        return ort_config.read(text, path)
    return flat.read(flat.words(text), path)


def read_list(path: str | os.PathLike[str]) -> OpList:
    oplist = parse_list(read_text(path), os.fspath(path))
    for warning in oplist.warnings:
        log.warning("%s", warning)
    return oplist
