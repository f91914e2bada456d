"""What the processes of `processes.py` have done already when they start."""

import gc
import warnings
from importlib import import_module

import speedups

speedups.collect_garbage_rarely()
for name in ("build", "check", "metrics", "run_model", "select"):
    import_module(f"opcarve.api.{name}")
for name in ("cli.app", "vendors.executorch.programs", "vendors.onnx.exporters", "vendors.onnx.runtime"):
    import_module(f"opcarve.{name}")
speedups.apply()
with warnings.catch_warnings(action="ignore"):
    speedups.warm_up()
gc.freeze()
