"""Reduces a vendor's exception or log to one line that is the same from run to run."""

import re

from opcarve.errors import OpcarveError

_MAX_LENGTH = 240
_NOISE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Terminal colours.
        (r"\x1b\[[0-9;]*m", ""),
        # Each way to print an operator becomes `aten::add.Tensor`.
        (r"<OpOverload\(op='(\w+)\.(\w+)', overload='(\w+)'\)>", r"\1::\2.\3"),
        (r"torch\._?ops\.(\w+)\.(\w+\.\w+)", r"\1::\2"),
        (r"<EdgeOpOverload: (\w+)\.([\w.]+)>: schema = .*? with args:", r"\1::\2"),
        (r"(::\w+)\.default\b", r"\1"),
        # ONNX Runtime's prefixes and node names.
        (r"\[ONNXRuntimeError\] : \d+ : \w+ : ", ""),
        (r"Load model from .*? failed: ?", ""),
        (r" node with name '[^']*'|, node name: [^)]*| Name:'[^']*'| in node \([^)]*\)", ""),
        # Addresses, and places in C++ source.
        (r"(?:/[\w.+-]+)+\.(?:cc|cpp|h):\d+ (?:.*?\) (?:const )?(?:\[with .*?\] )?)?", ""),
        (r" at 0x[0-9a-f]+", ""),
        (r"(?:[EFI] [\d:.]+ executorch:|\[)\w+\.(?:cpp|h):\d+\] ", ""),
        (r"In function \w+\(\), ", ""),
        # Links, and advice that is the same for every failure.
        (r" \(https://\S+\)", ""),
        (r"\.? +(?:Failure message:|Please |There should be a decomp|There are a few|\[Caused by the value).*", ""),
        (r"\s+", " "),
    )
]


def tidy(text: str) -> str:
    """Return the first line that says something, without addresses, node names, paths and requests to file a bug."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:
        return ""
    line = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    for pattern, replacement in _NOISE:
        line = pattern.sub(replacement, line)
    line = line.strip().removesuffix('."').removesuffix(".").strip()
    return line if len(line) <= _MAX_LENGTH else line[: _MAX_LENGTH - 3] + "..."


def reason_for(error: BaseException) -> str:
    """Return the innermost cause as one line. Exporters wrap it in advice that is the same for every failure."""
    seen = [error]
    while not isinstance(error, OpcarveError) and error.__cause__ and error.__cause__ not in seen:
        error = error.__cause__
        seen.append(error)
    text = tidy(str(error))
    needs_its_type = not text or isinstance(error, LookupError | AssertionError | TypeError | AttributeError)
    return f"{type(error).__name__}: {text}".removesuffix(": ") if needs_its_type else text
