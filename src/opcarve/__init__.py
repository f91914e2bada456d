"""From a PyTorch model to its operators, their kernels, and a runtime that holds nothing else.

Names are imported on first use, so `opcarve.load` never pays for torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opcarve.errors import InputError as InputError
    from opcarve.errors import OpcarveError as OpcarveError
    from opcarve.errors import UnservedError as UnservedError
    from opcarve.errors import VerificationError as VerificationError

__version__ = "0.1.0"

# These packages go to the network unasked, some as they are imported, and only the environment stops them. Any command
# may import them through another package or the user's model, so this comes first. The user's own setting stands.
for _switch in (
    "ORT_DISABLE_TELEMETRY",
    "OPENVINO_TELEMETRY_OPTOUT",
    "HF_HUB_DISABLE_TELEMETRY",
    "DISABLE_SAFETENSORS_CONVERSION",
):
    os.environ.setdefault(_switch, "1")

_HOMES = {
    "bench": "api.bench",
    "Benchmark": "api.bench",
    "bench_task": "api.bench_task",
    "build": "api.build",
    "census": "api.census",
    "check": "api.check",
    "compile": "api.compile",
    "diff": "api.diff",
    "explain": "api.explain",
    "metrics": "api.metrics",
    "ops": "api.ops",
    "package": "api.package",
    "record_metrics": "api.metrics",
    "register_handler": "operators.handlers",
    "report": "render.publish",
    "run": "api.run",
    "select": "api.select",
    "verify": "api.verify",
    "write_page": "render.pages.page",
    "load": "runtime",
    "Declined": "operators.plan",
    "Verdict": "common.records.verdicts",
    "InputError": "errors",
    "OpcarveError": "errors",
    "UnservedError": "errors",
    "VerificationError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opcarve' has no attribute {name!r}")
    return getattr(import_module(f"opcarve.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
