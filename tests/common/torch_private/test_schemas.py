from opcarve.common.torch_private.schemas import accepts_callers_of, all_schemas, parse_schema


def test_schemas_of_the_dispatcher_and_of_torchscript_are_listed():
    assert {"aten::add.Tensor", "aten::relu", "aten::add.int"} <= all_schemas().keys()


def test_compatibility_has_a_direction():
    old, new = parse_schema("a::f(Tensor x) -> Tensor"), parse_schema("a::f(Tensor x, int n=1) -> Tensor")
    assert accepts_callers_of(new, old)
    assert not accepts_callers_of(old, new)


def test_a_schema_that_cannot_be_parsed_is_none():
    assert parse_schema("a::f(__torch__.torch.classes.no.Such x) -> Tensor") is None
    assert parse_schema("nonsense(") is None
