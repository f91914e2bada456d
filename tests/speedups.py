"""Work that the tests' processes would repeat hundreds of times. No result depends on any of this."""

import gc
import hashlib
import os
import shutil
import uuid
from functools import cache, wraps
from pathlib import Path

OBJECTS = "OPCARVE_TEST_OBJECTS"
"""The variable that names the folder of object files, which all processes of a run share."""

ENVIRONMENT = {
    # Two workers share two cores, where a thread that spins takes the other's time.
    "OMP_WAIT_POLICY": "passive",
    # Inductor would compile a probe for each vector instruction set, and precompile headers that it uses once.
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    "AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL": "O0",
}


def collect_garbage_rarely():
    """torch and the exporters hold a million objects, and Python's default would scan them again and again."""
    gc.set_threshold(100_000, 20, 100)


def _sharing_objects(compile_unit):
    """The same command on the same text gives the object that it gave before.

    Many tests build the same model, and models with the same signature share all their C but the kernels.
    """

    @wraps(compile_unit)
    def shared(toolchain, folder, source, out, flags, static=False):
        if "CC" in os.environ:  # The test may be about this compiler, or about when it runs.
            return compile_unit(toolchain, folder, source, out, flags, static)
        if "_kernels" in source:  # Only builds of the same model share these, so the preprocessor would not pay.
            text = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.[ch]")))
        else:
            compile_unit(toolchain, folder, source, out, [*flags, "-E", "-P"], static)
            text = (folder / out).read_bytes()
        key = hashlib.sha256(repr((toolchain, source, flags, static)).encode() + text).hexdigest()
        stored = Path(os.environ[OBJECTS], key)
        if stored.exists():
            shutil.copyfile(stored, folder / out)
        else:
            compile_unit(toolchain, folder, source, out, flags, static)
            shutil.copyfile(folder / out, stored.with_name(uuid.uuid4().hex)).replace(stored)
        return None

    return shared


def apply():
    from torch._export import utils

    from opcarve.native.toolchain.compilers import Toolchain

    Toolchain._compile_unit = _sharing_objects(Toolchain._compile_unit)
    # It looks up each of torch's composite operators, so that `torch.ops` lists them, 30 times for each decomposition.
    utils._materialize_cpp_cia_ops = cache(utils._materialize_cpp_cia_ops)


@cache
def warm_up():
    """A first export imports hundreds of modules and fills tables, which each forked process would do for itself."""
    import torch

    from opcarve.common.torch_private.onnx_registries import exporter_functions

    torch.export.export(torch.nn.ReLU(), (torch.ones(2),)).run_decompositions()
    exporter_functions(20)
