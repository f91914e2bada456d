"""Find the results of convolutions that no convolution reads, and that are quicker to keep as levels all the same.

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


def _is_like(node: Node, other: Node) -> bool:
    own, wanted = node.meta.get("val"), other.meta.get("val")
    return torch.is_tensor(own) and torch.is_tensor(wanted) and str(own.shape) == str(wanted.shape)


def _head_of(node: Node, convolutions: Mapping[Node, Convolution]) -> Node | None:
    """The convolution of which the node's value is an elementwise function, such as a batch norm and an activation."""
    source: Node | None = node
    while source is not None and source not in convolutions:
        # A batch norm gives a tuple, of which the next node takes the first.
        inputs = source.all_input_nodes
        sources = [other for other in inputs if _is_like(other, node) or isinstance(other.meta.get("val"), tuple)]
        source = sources[0] if len(sources) == 1 else None
    return source


def _is_squeezed(node: Node) -> bool:
    targets = [user.target for user in node.users]
    return len(targets) == 2 and aten.mul.Tensor in targets and any(target in _AVERAGES for target in targets)


def _waits_for_another(node: Node, head: Node, convolutions: Mapping[Node, Convolution]) -> bool:
    """Whether all that reads it is an addition, which a later convolution does."""
    if [user.target for user in node.users] != [aten.add.Tensor]:
        return False
    others = [other for other in next(iter(node.users)).all_input_nodes if other is not node and _is_like(other, node)]
    later = _head_of(others[0], convolutions) if others else None
    order = list(convolutions)
    return later is not None and order.index(later) > order.index(head)


def junctions(lowered: Lowered) -> Iterator[tuple[Node, Convolution]]:
    """Each such node, with the convolution that computes it."""
    convolutions = {use.node: use.step for use in lowered.constant_uses if isinstance(use.step, Convolution)}
    for node in lowered.nodes.values() if convolutions else ():
        head = _head_of(node, convolutions)
        if head and (_is_squeezed(node) or _waits_for_another(node, head, convolutions)):
            yield node, convolutions[head]
