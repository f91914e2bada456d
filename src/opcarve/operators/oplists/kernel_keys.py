"""Reads ExecuTorch's kernel keys. `v1/6;0,1|4;0` is a float32 matrix and an int64 vector, with their dim orders."""

import re
from collections.abc import Iterable

KERNEL_KEY = re.compile(r"default|v\d+(?:/(?:\d{1,2};[\d,]*(?:\|\d{1,2};[\d,]*)*)?)?")


def kernel_dtypes(keys: frozenset[str]) -> set[int] | None:
    """Return the dtypes that ExecuTorch's generator keeps for these keys, or None if it keeps all."""
    tensor_lists = [key.partition("/")[2] for key in keys]
    if not all(tensor_lists):
        return None
    return {int(tensor.partition(";")[0]) for tensors in tensor_lists for tensor in tensors.split("|")}


def dtype_names(numbers: Iterable[int]) -> list[str]:
    """Return the dtypes as ExecuTorch and PyTorch's C++ name them: `Float`, `Long`."""
    from executorch.codegen.tools.gen_selected_op_variants import dtype_enum_to_type

    return [dtype_enum_to_type.get(str(number), str(number)) for number in sorted(numbers)]
