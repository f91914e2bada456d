"""`check` beside the real thing, on the models from deployment reports: make check-cases [MODELS="NAME..."]."""

import copy
import sys
import tempfile
from importlib import import_module

import torch
from torch.utils import _pytree as pytree

import opcarve
from cases.deployed import CASES
from opcarve.capture.export.tracing import quiet_torch
from opcarve.errors import first_line


def answers_yes(question):
    try:
        return bool(question()), ""
    except Exception as error:
        return False, first_line(error, 120)


def checks(case, target):
    return opcarve.check(case.model, case.args, dynamic=case.dynamic, targets=target, cache=False).ok


def builds(case):
    with tempfile.TemporaryDirectory() as folder:
        return opcarve.build(case.model, case.args, dynamic=case.dynamic, out=f"{folder}/net").ok


def runs_on_onnxruntime(case):
    """As a user would: the module goes to the exporter, and the session gets each call in turn.

    The file has no input for a Python number, so calls that change one cannot be put to it. `check` notes that.
    """
    torch.backends.mha.set_fastpath_enabled(False)  # On it, eager gives zeros at padded positions.
    axes = {name: {} for name in case.model.forward.__code__.co_varnames[1 : 1 + len(case.args)]}
    for key in case.dynamic or ():
        name, axis = key.split(":")
        axes[name][int(axis)] = torch.export.Dim.DYNAMIC
    with quiet_torch(), torch.no_grad():
        dynamic = tuple(each or None for each in axes.values()) if case.dynamic else None
        program = torch.onnx.export(copy.deepcopy(case.model), case.args, dynamic_shapes=dynamic, verbose=False)
        for args in (case.args, *case.others):
            if any(not torch.is_tensor(a) and a != b for a, b in zip(args, case.args, strict=True)):
                continue
            expected = pytree.tree_leaves(case.model(*args))
            tensors = [each for each in args if torch.is_tensor(each)]
            torch.testing.assert_close(list(program(*tensors)), expected, rtol=1e-3, atol=1e-4)
    return True


def main(names):
    for vendor in ("onnxscript.function_libs.torch_lib.ops", "onnxruntime"):
        import_module(vendor)
    disagreements = 0
    for name in names or CASES:
        for target, really in (("native", builds), ("onnxruntime", runs_on_onnxruntime)):
            said, _ = answers_yes(lambda: checks(CASES[name](), target))  # noqa: B023 - it is called at once.
            did, why = answers_yes(lambda: really(CASES[name]()))  # noqa: B023
            disagreements += said != did
            print(
                f"{name:32} {target:12} check {said!s:5} real {did!s:5} {'DISAGREE' * (said != did)} {why}", flush=True
            )
    print(f"{disagreements} disagreements")
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
