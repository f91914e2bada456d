"""The build that `--like` names: what its manifest records, and the files of it that a new build keeps."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import opcarve
from opcarve.common.paths import user_path
from opcarve.common.records import manifest as manifest_file
from opcarve.errors import InputError
from opcarve.runtime import checksums
from opcarve.runtime.folder import damaged, read_manifest


@dataclass(frozen=True, kw_only=True)
class WeightChoice:
    """A WeightChoice says how one weight is stored."""

    shape: Sequence[int]
    format: str | None
    """The class and the name of its format, before that was adapted to the target. None is a plain constant."""
    byte_range: str | None
    """For int8 filters, the `oc_int8_range` that their kernel was compiled for."""
    note: str | None


@dataclass(frozen=True, kw_only=True)
class ConvolutionChoices:
    """ConvolutionChoices names the tensors around int8 convolutions that calibration gave a step of their own."""

    equalised_inputs: Sequence[str] = ()
    quantised_junctions: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Choices:
    """Choices holds all that shapes a build's code, and that the weights' values or the machine decided."""

    winograd: bool
    has_bfloat16: bool
    weights: Sequence[WeightChoice]
    convolutions: ConvolutionChoices
    stored_states: Sequence[int]
    """The numbers of the state's buffers whose first values are in the weights file. The others start as zeros."""


@dataclass(frozen=True, kw_only=True)
class EarlierBuild:
    """An EarlierBuild is one whose library a new build keeps."""

    folder: Path
    manifest: Mapping[str, Any]
    checksums: Mapping[str, str]
    choices: Choices

    def refusal(self, difference: str, remedy: str = "give a model of the same architecture") -> InputError:
        """Return the error for a model whose weights this build's library cannot take."""
        return InputError(
            f"the model does not fit the library in {self.folder}: {difference}; {remedy}, or build without --like"
        )

    def from_another_release(self) -> InputError:
        """Return the error for a library whose C this release would not write."""
        release = self.manifest.get("opcarve")
        maker = "another revision of opcarve" if release == opcarve.__version__ else "opcarve"
        return InputError(
            f"the library in {self.folder} was built by {maker} {release}, whose C differs from this one's; "
            "install that one, or build without --like and ship the new library"
        )

    def has_copy_of(self, folder: Path, name: str) -> bool:
        """Return whether a file in `folder` is the same as this build's of that name."""
        return not any(checksums.file_problems(folder, {name: self.checksums.get(name, "")}))

    def require_intact(self, names: Iterable[str], folder: Path | None = None) -> None:
        """Raise InputError unless these files of the build, or their copies in `folder`, are as they were built."""
        _require_intact(self.folder, folder or self.folder, self.checksums, names)


def _require_intact(build: Path, folder: Path, stored: Mapping[str, str], names: Iterable[str]) -> None:
    if problem := next(checksums.file_problems(folder, {name: stored.get(name, "") for name in names}), None):
        raise damaged(build, problem)


def _choices_from_json(fields: Mapping[str, Any]) -> Choices:
    weights = [WeightChoice(**weight) for weight in fields["weights"]]
    return Choices(**{**fields, "weights": weights, "convolutions": ConvolutionChoices(**fields["convolutions"])})


def read_earlier_build(like: str | os.PathLike[str]) -> EarlierBuild:
    """Read the build that `--like` names, or raise InputError. Its weights file need not be there."""
    folder = user_path(like)
    manifest = read_manifest(folder)
    if "choices" not in manifest:
        raise InputError(
            f"{folder} is a package's build, or one of an earlier release whose library takes only its own weights; "
            "build once without --like, ship that library, and give its folder to later builds"
        )
    try:
        stored = checksums.read_checksums(folder)
    except OSError as error:
        raise damaged(folder, f"{checksums.FILE} cannot be read ({error.strerror})") from error
    if stored is None:
        raise damaged(folder, f"{checksums.FILE} is damaged")
    _require_intact(folder, folder, stored, [manifest_file.FILE])
    try:
        choices = _choices_from_json(manifest["choices"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder} is from a later release; upgrade opcarve, or build without --like") from error
    return EarlierBuild(folder=folder, manifest=manifest, checksums=stored, choices=choices)
