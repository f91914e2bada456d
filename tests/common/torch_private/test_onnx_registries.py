import inspect

import torch

from opcarve.common.torch_private import onnx_registries

aten = torch.ops.aten


def test_the_default_exporters_registry():
    functions = onnx_registries.exporter_functions(20)
    assert "def aten_sin" in inspect.getsource(functions[aten.sin.default][0])
    decompositions = onnx_registries.exporter_decompositions(20)
    assert aten.erfinv.default in decompositions
    assert aten.sin.default not in decompositions


def test_the_library_of_functions_is_parsed_once():
    onnx_registries.exporter_functions(20)
    parses = onnx_registries._library.cache_info()
    with onnx_registries.parsing_once():
        torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(2),), verbose=False)
    assert onnx_registries._library.cache_info()[:2] == (parses.hits + 1, 1)


def test_the_legacy_registry_has_every_opset():
    assert len(onnx_registries.legacy_names()) == 401
    assert onnx_registries.legacy_function("aten::bitwise_and", 17) is None
    assert callable(onnx_registries.legacy_function("aten::bitwise_and", 18))
