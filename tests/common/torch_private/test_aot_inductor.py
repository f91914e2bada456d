import inspect

import pytest
import torch

from opcarve.common.torch_private.aot_inductor import package_runner


def test_the_compiler_takes_the_arguments_that_we_pass():
    from torch._inductor import aoti_compile_and_package

    assert {"package_path", "inductor_configs"} <= inspect.signature(aoti_compile_and_package).parameters.keys()


def test_the_loader_takes_the_arguments_that_we_pass(tmp_path):
    # A changed signature would be a TypeError.
    with pytest.raises(RuntimeError):
        package_runner(tmp_path / "missing.pt2", "model")
    assert callable(torch._C._aoti.AOTIModelPackageLoader.run)
