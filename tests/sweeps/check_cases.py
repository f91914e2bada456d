"""Compare `check` with really building and running the models from deployment reports:

make check-cases [MODELS="NAME..."]
"""

import copy
import sys
import tempfile
from functools import partial
from importlib import import_module

import torch
from torch.utils import _pytree as pytree

import opcarve
from cases.deployed import CASES
from opcarve.capture.export.tracing import quiet_torch
from opcarve.errors import first_line


def succeeds(attempt, name):
    """Return whether an attempt on a fresh copy of the named case succeeds, and what it raised if not."""
    try:
        return bool(attempt(CASES[name]())), ""
    except Exception as error:
        return False, first_line(error, 120)


def checks(case, target):
    return opcarve.check(case.model, case.args, dynamic=case.dynamic, targets=target, cache=False).ok


def builds(case):
    with tempfile.TemporaryDirectory() as folder:
        return opcarve.build(case.model, case.args, dynamic=case.dynamic, out=f"{folder}/net").ok


def runs_on_onnxruntime(case):
    """Export the module as a user would, and give the session each call in turn.

    The file has no input for a Python number, so calls that change one cannot be put to it. `check` notes that.
    """
    torch.backends.mha.set_fastpath_enabled(False)  # On it, eager gives zeros at padded positions.
    axes = {name: {} for name in case.model.forward.__code__.co_varnames[1 : 1 + len(case.args)]}
    for key in case.dynamic or ():
        name, axis = key.split(":")
        axes[name][int(axis)] = torch.export.Dim.DYNAMIC
    with quiet_torch(), torch.no_grad():
        dynamic = tuple(input_axes or None for input_axes in axes.values()) if case.dynamic else None
        program = torch.onnx.export(copy.deepcopy(case.model), case.args, dynamic_shapes=dynamic, verbose=False)
        for args in (case.args, *case.others):
            if any(
                not torch.is_tensor(value) and value != example for value, example in zip(args, case.args, strict=True)
            ):
                continue
            expected = pytree.tree_leaves(case.model(*args))
            tensors = [value for value in args if torch.is_tensor(value)]
            torch.testing.assert_close(list(program(*tensors)), expected, rtol=1e-3, atol=1e-4)
    return True


def main(names):
    for vendor in ("onnxscript.function_libs.torch_lib.ops", "onnxruntime"):
        import_module(vendor)
    disagreements = 0
    for name in names or CASES:
        for target, real_attempt in (("native", builds), ("onnxruntime", runs_on_onnxruntime)):
            predicted, _ = succeeds(partial(checks, target=target), name)
            actual, error = succeeds(real_attempt, name)
            disagreements += predicted != actual
            flag = "DISAGREE" if predicted != actual else ""
            print(f"{name:32} {target:12} check {predicted!s:5} real {actual!s:5} {flag} {error}", flush=True)
    print(f"{disagreements} disagreements")
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
