"""A handler that gives `torch.pinverse` and `linalg.inv` to NumPy. Installing it puts it in the default order."""

import numpy as np

from opcarve import Verdict

FUNCTIONS = {"aten::pinverse": np.linalg.pinv, "aten::linalg_inv": np.linalg.inv}


class NumpyInverse:
    name = "numpy-inverse"
    before = "aten"

    def accepts(self, call, options):
        if call.op not in FUNCTIONS or len(call.node.args) > 1:
            return Verdict("unsupported", reason="it only inverts matrices, with the default options")
        if call.node.meta["val"].device.type != "cpu":
            return Verdict("unsupported", reason="NumPy needs a tensor on the CPU")
        return Verdict("supported")

    def prepare(self, piece, options):
        import torch

        def invert(op, matrix):
            return torch.from_numpy(FUNCTIONS[op](matrix.numpy(force=True)))

        module, weights = piece.graph_module, list(piece.weights.values())
        for node in module.graph.nodes:
            if node.op == "call_function":
                node.target, node.args = invert, (node.target.name(), *node.args)
        module.recompile()
        return lambda *inputs: module(*weights, *inputs)


HANDLER = NumpyInverse()
