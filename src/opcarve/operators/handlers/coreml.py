"""Defines the target `coreml`, whose argument is a version of iOS."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opcarve.common.cache import versions
from opcarve.common.records.verdicts import Verdict
from opcarve.errors import InputError
from opcarve.operators.plan import Options
from opcarve.operators.probe import Trial

if TYPE_CHECKING:
    from opcarve.capture.graph.calls import Call


_IOS_VERSIONS = (15, 16, 17, 18, 26)
"""The first is the oldest that takes an ML program, and the converter's default."""


@dataclass(frozen=True)
class CoreML:
    """A model passes if coremltools converts it. Nothing is run, since only macOS could."""

    ios: int = _IOS_VERSIONS[0]
    name = "coreml"
    extra = "coreml"
    calls_export = True

    def with_argument(self, argument: str) -> CoreML:
        version = argument.strip().lower().removeprefix("ios")
        if version not in map(str, _IOS_VERSIONS):
            choices = ", ".join(f"iOS{ios}" for ios in _IOS_VERSIONS)
            raise InputError(f"coreml has no deployment target {argument!r}; choose from {choices}")
        return CoreML(int(version))

    def identity(self) -> Sequence[str]:
        return str(self.ios), *versions("coremltools")

    def alternatives(self) -> Sequence[str]:
        """Return the later versions, the oldest first, since it serves the most devices."""
        return [f"{self.name}:iOS{ios}" for ios in _IOS_VERSIONS if ios > self.ios]

    def accepts(self, call: Call, options: Options) -> Verdict:
        from opcarve.operators.catalog.targets.coreml import coreml_support

        return coreml_support().call_verdict(call)

    def declares(self, op: str) -> Verdict:
        from opcarve.operators.catalog.targets.coreml import coreml_support

        return coreml_support().operator_verdict(op)

    def probe(self, trial: Trial) -> Verdict:
        from opcarve.operators.vendors.coreml import convert

        try:
            convert(trial.sampled.program, trial.folder, self.ios)
        except ValueError as error:
            # Tried alone, a call that changes nothing returns its input. That is the converter's last check.
            if trial.sampled.is_whole or "both as function's input and output" not in str(error):
                raise
        return Verdict("supported", "converted")


HANDLER = CoreML()
