"""What `verify` found, in the terminal."""

from opcarve.common.records.verify import VerifyResult
from opcarve.render.terminal import console, printable, table

_VERDICTS = {True: "passes", False: "fails", None: "is unverified"}


def print_verify(result: VerifyResult) -> None:
    rows = [("problem", problem) for problem in result.problems]
    if result.remedy:
        rows.append(("remedy", result.remedy))
    if result.ok is not False:
        rows.append(("files", f"{result.files} match their checksums" if result.files else "all are there"))
        if result.samples:
            rows.append(("answers", f"right on {result.samples} of {result.samples} stored calls, as {result.cpu}"))
        elif result.cpu:
            rows.append(("library", f"opens its weights, as {result.cpu}"))
    rows += [("not checked", line) for line in result.unchecked]
    out = console()
    out.print(printable(f"{result.folder} {_VERDICTS[result.ok]}"), style="bold", soft_wrap=True)
    out.print(table((f"  {label}", value) for label, value in rows))
