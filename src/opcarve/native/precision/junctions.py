"""Finds junctions: results of convolutions that no convolution reads, but that are quicker to keep in int8.

One is the first of two products that are added, as in a residual block with a convolution on its shortcut. The other
is the tensor that a squeeze-and-excite block averages and then scales.
"""

from collections.abc import Iterator, Mapping

import torch
from torch.fx import Node

from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir.steps import Convolution

aten = torch.ops.aten

_AVERAGES = aten.mean.dim, aten._adaptive_avg_pool2d.default, aten.avg_pool2d.default


def _have_same_shape(first: Node, second: Node) -> bool:
    a, b = first.meta.get("val"), second.meta.get("val")
    # Comparing symbolic sizes as text adds no guard.
    return torch.is_tensor(a) and torch.is_tensor(b) and str(a.shape) == str(b.shape)


def _convolution_behind(node: Node, convolutions: Mapping[Node, Convolution]) -> Node | None:
    """Return the convolution of which a node is an elementwise function, such as a batch norm and an activation."""
    source = node
    while source not in convolutions:
        # A batch norm gives a tuple, of which the next node takes the first.
        inputs = source.all_input_nodes
        sources = [x for x in inputs if _have_same_shape(x, node) or isinstance(x.meta.get("val"), tuple)]
        if len(sources) != 1:
            return None
        (source,) = sources
    return source


def _is_squeezed_and_excited(node: Node) -> bool:
    targets = [user.target for user in node.users]
    return len(targets) == 2 and aten.mul.Tensor in targets and any(target in _AVERAGES for target in targets)


def _is_added_by_later_convolution(node: Node, head: Node, convolutions: Mapping[Node, Convolution]) -> bool:
    """Return whether a node's only reader is an addition that becomes the epilogue of a convolution after `head`."""
    if [user.target for user in node.users] != [aten.add.Tensor]:
        return False
    (addition,) = node.users
    addends = [x for x in addition.all_input_nodes if x is not node and _have_same_shape(x, node)]
    later = _convolution_behind(addends[0], convolutions) if addends else None
    order = list(convolutions)
    return later is not None and order.index(later) > order.index(head)


def junctions(lowered: Lowered) -> Iterator[tuple[Node, Convolution]]:
    """Yield the node of each junction, with the convolution that computes it."""
    convolutions = {use.node: use.step for use in lowered.constant_uses if isinstance(use.step, Convolution)}
    if not convolutions:
        return
    for node in lowered.nodes.values():
        head = _convolution_behind(node, convolutions)
        if head and (_is_squeezed_and_excited(node) or _is_added_by_later_convolution(node, head, convolutions)):
            yield node, convolutions[head]
