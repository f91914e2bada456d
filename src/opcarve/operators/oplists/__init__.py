"""Reads, writes and compares the operator lists from which a runtime is built with only some of its kernels.

- `lists` defines an `OpList`, whatever its format, and `names` checks the operator names in one.
- The formats are `selective_yaml` (PyTorch and ExecuTorch), `ort_config` (ONNX Runtime) and `flat`. `read` tells them
  apart, with the help of `text`, `safe_yaml` and `kernel_keys`.
- `runtimes` and `vendor_files` find what a model needs, and `build_settings` says how a build takes the list.
- `compatibility` and `shortfall` hold a list against a model, and `changes` against another list.
"""
