"""These canaries pin what capture and the compiler assume of torch's private API."""

import torch
from torch.export import Dim

from cases.edge_cases import Fn
from opcarve.common.torch_private import archives, decompositions, graphs, symbolic_sizes, tracing

aten = torch.ops.aten


def test_schemas_name_arguments_defaults_and_aliases():
    assert graphs.named_arguments(aten.add.Tensor, (1, 2), {}) == {"self": 1, "other": 2, "alpha": 1}
    assert [graphs.aliased_arguments(op) for op in (aten.add_.Tensor, aten.view.default)] == [
        {"self": True},
        {"self": False},
    ]


def test_the_tracer_can_keep_helper_frames():
    def helper(x):
        return x.sin()

    def stack():
        program = torch.export.export(Fn(helper), (torch.ones(2),))
        (node,) = program.graph.find_nodes(op="call_function", target=aten.sin.default)
        return node.stack_trace

    with tracing.full_stack_traces():
        assert "in helper" in stack()
    assert "in helper" not in stack()


def test_guards_hints_and_derived_ranges_survive_saving(tmp_path):
    n = Dim("n")
    model = Fn(lambda a, b, c: (a + b[1:], c * 2 if c.shape[0] % 2 else c + 1))
    examples = torch.ones(4), torch.ones(5), torch.ones(7)
    torch.export.save(
        torch.export.export(model, examples, dynamic_shapes=(({0: n}, {0: n + 1}, {0: Dim.AUTO}),)), tmp_path / "m.pt2"
    )
    program = archives.load_pt2(tmp_path / "m.pt2").exported_programs["model"]
    assert any("L['inputs'][2].size()[0] % 2" in guard for guard in symbolic_sizes.size_guards(program))
    symbolic_sizes.forget_derived_ranges(program)
    last = program.run_decompositions().graph.find_nodes(op="placeholder")[-1]
    assert symbolic_sizes.example_size(last.meta["val"].shape[0]) == 7


def test_a_guard_keeps_the_location_that_it_is_given():
    model = Fn(lambda x: x * 2 if x.shape[0] % 2 else x + 1)
    with symbolic_sizes.locating_guards(lambda: "here") as guards_so_far:
        program = torch.export.export(model, (torch.ones(7),), dynamic_shapes=(({0: Dim.AUTO},),))
    assert guards_so_far() == symbolic_sizes.size_guards(program)
    assert symbolic_sizes.guard_locations(program) == dict.fromkeys(guards_so_far(), "here") != {}


def test_there_are_decompositions_beyond_the_core_set():
    further = decompositions.further_decompositions()
    assert aten.bucketize.Tensor in further and aten.add_.Tensor not in further
