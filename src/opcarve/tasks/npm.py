"""What a task adds to an npm package. shipping/npm_task.py puts the package's files together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

JINJA = {"@huggingface/jinja": "0.5.13"}
"""The shared script template.js needs this exact version, because it corrects what this release does."""


@dataclass(frozen=True, kw_only=True)
class JavaScript:
    """The JavaScript of one build's task. All its scripts go into the package's folder `task`, beside text.js."""

    main_script: Path
    """The script that exports the class that the registry names."""
    types: Path
    """The TypeScript declarations of the interface `Model`, which `load` returns."""
    settings: Mapping[str, Any]
    """What the class's constructor gets as `settings`."""
    more_scripts: Sequence[Path] = ()
    shared_scripts: Sequence[str] = ()
    """The names of those in shipping/scripts/ that the task imports, beside the tokenizer's."""
    optional_classes: Mapping[str, str] = field(default_factory=dict)
    """Classes that index.js imports and hands to the constructor, each with the name of its script.

    The main script cannot import them itself, because only some builds have them and their dependencies.
    """
    dependencies: Mapping[str, str] = field(default_factory=dict)
    """The npm packages that the scripts import beside the tokenizer, with their versions."""
