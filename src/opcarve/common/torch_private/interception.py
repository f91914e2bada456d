"""This module intercepts the operators that a model calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from opcarve.common.torch_private.graphs import OpOverload


def intercepting(call: Callable[[OpOverload, Any, Any], Any]) -> AbstractContextManager[Any]:
    """Return a scope in which `call(op, args, kwargs)` replaces every operator outside the bodies of control flow."""

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            """Let `torch.compile` work under this mode, since in eager `torch.cond` goes through it."""
            return True

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(op, args, kwargs or {}) if isinstance(op, OpOverload) else op(*args, **kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]
