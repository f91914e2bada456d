import torch

from opcarve.common.torch_private import dispatcher
from torches import on_recorded_torch


def test_every_line_of_every_dump_is_parsed():
    for name in dispatcher.operator_names():
        lines = [line for line in torch._C._dispatch_dump(name).splitlines() if " :: " in line]
        assert len(dispatcher.registrations(name).kernels) == len(lines), name


def test_every_line_of_a_computed_table_is_parsed():
    for name in dispatcher.operator_names()[::20]:
        assert len(dispatcher.computed_table(name)) == torch._C._dispatch_dump_table(name).count("\n"), name


@on_recorded_torch
def test_a_kernel_knows_its_language_and_whether_it_was_overridden():
    meta = [kernel for kernel in dispatcher.registrations("aten::add.Tensor").kernels if kernel.key == "Meta"]
    assert [(kernel.python, kernel.active) for kernel in meta] == [(True, True), (False, False)]
    assert meta[0].source.startswith("torch/_meta_registrations.py:")
    assert meta[1].source.startswith("build/aten/src/ATen/RegisterMeta")


def test_a_custom_operator_points_at_its_author_and_not_at_torch():
    @torch.library.custom_op("canary::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @double.register_kernel("cpu")
    def on_cpu(x):
        return x + x

    @double.register_fake
    def fake(x):
        return torch.empty_like(x)

    table = dispatcher.computed_table("canary::double")
    sources = [dispatcher.registrations("canary::double").source, table["CPU"].source, table["Meta"].source]
    assert all(source.partition(":")[0].endswith("test_dispatcher.py") for source in sources)
    lines = [int(source.partition(":")[2]) for source in sources]
    assert lines[0] < lines[1] < lines[2]


def test_a_kernel_without_a_schema_is_found():
    with torch.library._scoped_library("canary_dangling", "IMPL") as library:
        library.impl("orphan", lambda x: x, "CPU")
        assert "canary_dangling::orphan" in dispatcher.operator_names()
        orphan = dispatcher.registrations("canary_dangling::orphan")
    assert (orphan.schema, orphan.keys) == (None, {"CPU"})


def test_fallbacks_and_keys_are_read_without_leaving_an_operator_behind():
    before = dispatcher.operator_names()
    fallbacks = {kernel.key: kernel for kernel in dispatcher.backend_fallbacks()}
    assert fallbacks["BackendSelect"].fallthrough and not fallbacks["Python"].fallthrough
    assert "CPU" not in fallbacks
    assert {"CPU", "AutocastMPS", "PrivateUse1"} <= set(dispatcher.runtime_keys())
    assert dispatcher.operator_names() == before
