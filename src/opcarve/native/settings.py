"""What a caller asks of one build."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opcarve.native.arithmetic import FULL_PRECISION, Arithmetic
from opcarve.native.earlier_build import EarlierBuild
from opcarve.native.extension import Extension
from opcarve.native.toolchain.compilers import Toolchain
from opcarve.native.toolchain.targets import Target
from opcarve.reference.samples import Sample
from opcarve.reference.tolerance import Tolerance

_MAX_STORED_ZEROS = 16 << 10


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Settings holds the options of a build, checked and with their defaults resolved."""

    toolchain: Toolchain
    cpu: str
    """One CPU, or several ISA levels with commas between them."""
    cpu_was_given: bool = False
    """Whether the user named `cpu`. To a default, `package` may add the ISA levels below it."""
    name: str = "model"
    """The prefix of the files and the C symbols."""
    model: str = ""
    """The model as the user named it."""
    commit: str | None = None
    """The hub's commit of an `hf:` model."""
    arithmetic: Arithmetic = FULL_PRECISION
    tolerance: Tolerance = field(default_factory=Tolerance)
    samples: Sequence[Sample] = ()
    """The inputs to calibrate and verify on, in the order in which they run."""
    max_memory: int | None = None
    """The most bytes that a run on one thread may need."""
    allow_holes: bool = False
    """Whether a range may have sizes that eager takes and the build does not."""
    extension: Extension = field(default_factory=Extension)
    measures_costs: bool = False
    """Whether to measure each kernel's machine code, which takes a second link."""
    like: EarlierBuild | None = None
    """The build whose library and choices this one keeps."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The caller's options, for the manifest to record."""

    @property
    def max_stored_zeros(self) -> int:
        """The most bytes of a buffer of the state that is stored even if it starts as zeros, as it may not next time.

        A microcontroller has no flash to spare, and a task's state is a cache, which always starts empty.
        """
        return 0 if self.target.microcontroller or self.extension.drives_entries else _MAX_STORED_ZEROS

    @property
    def target(self) -> Target:
        return self.toolchain.target

    @property
    def real_samples(self) -> Sequence[Sample]:
        """The samples, if they show the ranges of real inputs."""
        return () if self.extension.has_synthetic_samples else self.samples

    @property
    def calibration_samples(self) -> Sequence[Sample]:
        """The samples on which weights are measured."""
        return self.extension.calibration_samples or self.samples

    @property
    def rounding_samples(self) -> Sequence[Sample]:
        """The samples whose activations are real enough for GPTQ-style rounding to go by."""
        return self.extension.calibration_samples or self.real_samples
