"""What the processes of `processes.py` have done already when they start."""

import gc
import warnings
from importlib import import_module

import speedups
from torches import available

speedups.collect_garbage_rarely()
for name in ("build", "check", "check_model", "metrics", "run_model", "select"):
    import_module(f"opcarve.api.{name}")
import_module("opcarve.cli.app")
for name in available("executorch.programs", "onnx.exporters", "onnx.runtime"):
    import_module(f"opcarve.operators.vendors.{name}")
speedups.apply()
with warnings.catch_warnings(action="ignore"):
    speedups.warm_up()
gc.freeze()
