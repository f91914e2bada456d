"""Canaries for torch_private.decomposing, and for the numbers of the `.pt2` format."""

import torch
from torch._export.serde.schema import SCHEMA_VERSION
from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE

from cases.edge_cases import Fn
from opcarve.capture import saved_graph
from opcarve.torch_private import decomposing

aten = torch.ops.aten


def test_tables():
    assert aten.silu.default in decomposing.core_decompositions()
    assert aten.native_layer_norm.default in decomposing.every_decomposition()
    assert aten.native_layer_norm.default not in decomposing.core_decompositions()


def test_kinds_of_operator():
    assert [decomposing.is_composite(op) for op in (aten.linear.default, aten.sin.default, aten.add.int)] == [
        True,
        False,
        False,
    ]
    assert [decomposing.is_dispatched(op) for op in (aten.add.Tensor, aten.add.int)] == [True, False]
    assert {"Tensor", "int"} <= {each.overload_name for each in decomposing.all_schemas() if each.name == "aten::add"}


def test_tracing_applies_the_table():
    with decomposing.fake_mode():
        x = torch.empty(2)
    module = decomposing.trace(lambda x: aten.silu(x), [x], decomposing.core_decompositions())
    targets = {node.target for node in module.graph.nodes}
    assert aten.mul.Tensor in targets or aten.div.Tensor in targets
    assert aten.silu.default not in targets


def test_symbolic_sizes():
    sizes = (({0: torch.export.Dim("rows", min=3, max=9)},),)
    program = torch.export.export(Fn(lambda x: (x.repeat(2), x.nonzero())), (torch.rand(4),), dynamic_shapes=sizes)
    doubled, found = (node.meta["val"].shape[0] for node in program.graph.output_node().args[0])
    assert decomposing.size_limits(doubled) == {"min": 6, "max": 18}
    assert (decomposing.depends_on_data(doubled), decomposing.depends_on_data(found)) == (False, True)


def test_the_file_formats_numbers():
    theirs = {int(number): str(dtype).removeprefix("torch.") for dtype, number in _TORCH_TO_SERIALIZE_DTYPE.items()}
    assert (theirs, SCHEMA_VERSION[0]) == (saved_graph.DTYPES, saved_graph.SCHEMA_MAJOR)
