"""This module prints the result of `opcarve verify`."""

from collections.abc import Iterator

from opcarve.common.records.verify import VerifyResult
from opcarve.render.terminal import Field, print_summary

_VERDICTS = {True: "passes", False: "fails", None: "is unverified"}


def _fields(result: VerifyResult) -> Iterator[Field]:
    for problem in result.problems:
        yield "problem", problem
    if result.remedy:
        yield "remedy", result.remedy
    if result.ok is not False:
        yield "files", f"{result.files} match their checksums" if result.files else "all are there"
        if result.samples:
            yield "answers", f"right on {result.samples} of {result.samples} stored calls, as {result.cpu}"
        elif result.cpu:
            yield "library", f"opens its weights, as {result.cpu}"
    for omission in result.unchecked:
        yield "not checked", omission


def print_verify(result: VerifyResult) -> None:
    """Print whether the deployed build passes, what was checked, and what was not."""
    print_summary(f"{result.folder} {_VERDICTS[result.ok]}", _fields(result))
