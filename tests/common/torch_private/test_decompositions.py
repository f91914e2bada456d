"""These canaries pin torch's decompositions, its symbolic sizes, and the numbers of the `.pt2` format."""

import torch
from torch._export.serde.schema import SCHEMA_VERSION
from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE

from cases.edge_cases import Fn
from opcarve.capture.sources import saved_graph
from opcarve.common.torch_private import decompositions, schemas, symbolic_sizes

aten = torch.ops.aten


def test_tables():
    assert aten.silu.default in decompositions.core_decompositions()
    assert aten.native_layer_norm.default in decompositions.every_decomposition()
    assert aten.native_layer_norm.default not in decompositions.core_decompositions()


def test_kinds_of_operator():
    assert [decompositions.is_composite(op) for op in (aten.linear.default, aten.sin.default, aten.add.int)] == [
        True,
        False,
        False,
    ]
    assert [decompositions.is_dispatched(op) for op in (aten.add.Tensor, aten.add.int)] == [True, False]
    assert {"aten::add.Tensor", "aten::add.int"} <= schemas.all_schemas().keys()


def test_tracing_applies_the_table():
    with decompositions.fake_mode():
        x = torch.empty(2)
    module = decompositions.trace(lambda x: aten.silu(x), [x], decompositions.core_decompositions())
    targets = {node.target for node in module.graph.nodes}
    assert aten.mul.Tensor in targets or aten.div.Tensor in targets
    assert aten.silu.default not in targets


def test_symbolic_sizes():
    sizes = (({0: torch.export.Dim("rows", min=3, max=9)},),)
    program = torch.export.export(Fn(lambda x: (x.repeat(2), x.nonzero())), (torch.rand(4),), dynamic_shapes=sizes)
    doubled, nonzero_count = (node.meta["val"].shape[0] for node in program.graph.output_node().args[0])
    assert symbolic_sizes.size_limits(doubled) == {"min": 6, "max": 18}
    assert (symbolic_sizes.depends_on_data(doubled), symbolic_sizes.depends_on_data(nonzero_count)) == (False, True)


def test_the_file_formats_numbers():
    torch_dtypes = {
        int(number): str(dtype).removeprefix("torch.") for dtype, number in _TORCH_TO_SERIALIZE_DTYPE.items()
    }
    assert (torch_dtypes, SCHEMA_VERSION[0]) == (saved_graph.DTYPES, saved_graph.SCHEMA_MAJOR)


def test_a_functional_trace_keeps_whole_the_composites_that_export_keeps():
    def function(x):
        return aten.linear(x.relu_(), x)

    overrides, rest = decompositions.split_as_export_does({})
    with decompositions.fake_mode():
        x = torch.empty(2, 2)
    with decompositions.overriding_composites(overrides):
        module = decompositions.trace(decompositions.functionalised(function), [x], rest)
    assert [node.target for node in module.graph.nodes][1:-1] == [aten.relu.default, aten.linear.default]
    assert decompositions.can_stay_whole(aten.linear.default)
    assert not decompositions.can_stay_whole(aten.reshape.default)
