"""What a caller may add to a build. A task is built this way, so the compiler itself knows no task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opcarve.common.records.build import Verification
from opcarve.reference.samples import Sample


@dataclass(frozen=True, kw_only=True)
class ExtraCApi:
    """An ExtraCApi holds the Jinja templates and the headers of further functions in a build's C API.

    Every template is rendered with `values`, and with the build's name as `name`.
    """

    declarations: Path
    """The template whose text goes into NAME.h."""
    definitions: Path
    """The template whose text ends NAME.c, where the runtime's own functions are in scope."""
    js_helpers: Path | None = None
    """The template whose text comes before the class `Model` in a WebAssembly build's NAME.js."""
    js_methods: Path | None = None
    """The template whose text goes inside that class."""
    js_types: Path | None = None
    """The template whose text ends NAME.d.ts, where it may add those methods to the interface `Model`."""
    headers: Sequence[Path] = ()
    """The headers that the definitions may include as "opcarve/FILE.h". They ship beside the runtime's own."""
    values: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Extension:
    """An Extension holds all that a caller adds to a build of its entries. The default adds nothing."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    """The contents of further files for the folder, by file name."""
    c_api: ExtraCApi | None = None
    manifest_fields: Mapping[str, Any] = field(default_factory=dict)
    verify: Callable[[Path, Verification], Verification] | None = None
    """A further check, which returns the verification with its own findings added, or raises VerificationError.

    It runs once the entries have passed, and is given a form of the folder that this process can load.
    """
    drives_entries: bool = False
    """Whether the extension, and not the user, chooses the entries' sizes and the order of their calls."""
    has_synthetic_samples: bool = False
    """Whether the extension made the samples up. They then say nothing of the ranges of real activations."""
    calibration_samples: Sequence[Sample] = ()
    """Realistic inputs, too many to verify on, on which weights are calibrated in place of the build's samples."""
