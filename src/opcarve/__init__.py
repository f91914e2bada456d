"""opcarve compiles a PyTorch model to a verified C library, and inspects the model's operators.

- To compile and ship a model, use `build`, `load`, `verify` and `package`. `serve` answers HTTP requests with it.
- To run a build over a whole table, use `run_corpus`, or in a Ray pipeline `Predictor` and `share_build`.
- To run a model through ordered handlers, use `compile`, `run` and `register_handler`.
- To inspect operators, use `check`, `ops`, `explain`, `census`, `select` and `diff`.
- To measure, use `metrics`, `record_metrics`, `bench`, `bench_task`, `report` and `write_page`.

The functions that take a model name it by the same arguments:

- `model` is an `nn.Module`, an `ExportedProgram`, or a dict of entries by name. It may also be a text, as on the
  command line: a `.pt2` file, `file.py:factory`, `package.module:factory`, `hf:ID`, a Hugging Face folder, or `demo`.
- `args` and `kwargs` are its example inputs. A bare module needs them, and for any other model they replace its own.
- `shapes` resizes example inputs, as `{"input_ids": (1, 128)}` or `["input_ids=1x128"]`.
- `dynamic` keeps axes symbolic within a range, as `{"input_ids:1": (1, 512)}` or `["input_ids:1=1..512"]`.
- `entry` takes one entry of a model that has several.

Bad input raises `InputError`, and every error that opcarve raises on purpose is an `OpcarveError`. Names are imported
on first use, so `opcarve.load` never pays for importing torch.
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
for _variable in (
    "ORT_DISABLE_TELEMETRY",
    "OPENVINO_TELEMETRY_OPTOUT",
    "HF_HUB_DISABLE_TELEMETRY",
    "DISABLE_SAFETENSORS_CONVERSION",
):
    os.environ.setdefault(_variable, "1")

_MODULE_OF = {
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
    "record_metrics": "api.record_metrics",
    "register_handler": "operators.handlers",
    "report": "render.publish",
    "run": "api.run",
    "run_corpus": "api.run_corpus",
    "Predictor": "api.corpus.predictor",
    "share_build": "api.corpus.shared_build",
    "select": "api.select",
    "serve": "api.serve",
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
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'opcarve' has no attribute {name!r}")
    return getattr(import_module(f"opcarve.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_OF)
