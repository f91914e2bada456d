"""A handler that gives `torch.linalg.inv` to NumPy. Installing this package puts it in the default order."""

import numpy as np

from opcarve import Verdict


class NumpyInverse:
    name = "numpy-inverse"
    before = "aten"

    def accepts(self, call, options):
        if call.op != "aten::linalg_inv":
            return Verdict("unsupported", reason="it only inverts matrices")
        if call.node.meta["val"].device.type != "cpu":
            return Verdict("unsupported", reason="NumPy needs a tensor on the CPU")
        return Verdict("supported")

    def prepare(self, piece, options):
        import torch

        def invert(matrix):
            return torch.from_numpy(np.linalg.inv(matrix.numpy(force=True)))

        module, weights = piece.graph_module, list(piece.weights.values())
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.linalg_inv.default):
            node.target = invert
        module.recompile()
        return lambda *inputs: module(*weights, *inputs)


HANDLER = NumpyInverse()
