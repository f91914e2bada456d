"""The decorators that declare how an operator is lowered, and the tables that they fill.

A lowering takes the operator's arguments in schema order, with a Buffer for each tensor. It may stop early: a call
that sets an argument which the lowering does not take is refused. A keyword `out` receives the (first) result's
type. Of several results, one that the lowering does not compute is None, and a model that uses it is refused.

A lowering that finds its result's size in the data takes no `out`, or takes it as `Result | None`.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

import torch

from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments, pytree, schema
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import Unsupported, compute
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Value, constant
from opcarve.native.ir.views import broadcast

aten = torch.ops.aten
prims = torch.ops.prims

Function = TypeVar("Function", bound=Callable[..., Any])
Condition = Annotated[Value, "read as true or false"]

_RESULT_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}
"""The arguments that only describe the result. A lowering need not take them, as the result's type is checked whole."""
_PROMOTED = Value, Value | None
"""The annotations of a pointwise function's parameters that take part in type promotion."""


@dataclass(frozen=True)
class Result:
    """The shape and the dtype that torch traced for an operator's result."""

    shape: Shape
    dtype: torch.dtype
    first_argument: Any = None
    """The first argument as torch traced it, for the few operators that depend on strides."""


@dataclass(frozen=True, kw_only=True)
class Lowering:
    """The function that lowers one overload, with what its signature says about the calls that it takes."""

    op: OpOverload
    function: Callable[..., Any]
    dtypes: frozenset[torch.dtype]
    """The dtypes that the result may have."""
    arity: int
    """How many of the operator's arguments the function takes."""
    wants_result: bool
    """Whether the function has the keyword `out`."""
    takes_values: tuple[bool, ...]
    """For each parameter, whether it may be a number that is read from a tensor."""
    finds_sizes: bool
    """Whether the function can do without a result whose shape is known beforehand."""

    def __call__(self, arguments: dict[str, Any], result: Result | None) -> Any:
        """Lower one call, given every argument in schema order, or raise Unsupported."""
        if result is None and not self.finds_sizes:
            raise Unsupported("the size of its result depends on the data, which is not supported for this operator")
        if result and result.dtype not in self.dtypes:
            raise Unsupported(f"{dtypes.name_of(result.dtype)} is not supported")
        for parameter in schema(self.op).arguments[self.arity :]:
            if parameter.name not in _RESULT_OPTIONS and arguments[parameter.name] != parameter.default_value:
                raise Unsupported(f"the argument {parameter.name} is not supported")
        taken = list(arguments.values())[: self.arity]
        for argument, takes_value in zip(taken, self.takes_values, strict=False):
            if not takes_value and any(isinstance(leaf, Value) for leaf in pytree.tree_leaves(argument)):
                raise Unsupported("an argument that depends on the data is not supported")
        return self.function(*taken, out=result) if self.wants_result else self.function(*taken)


LOWERINGS: dict[OpOverload, Lowering] = {}
COMPLEX_LOWERINGS: dict[OpOverload, Lowering] = {}
REWRITES: dict[OpOverload, Callable[..., Any]] = {}
REPLACEMENTS: dict[OpOverload, Callable[..., Any]] = {}
_FOREIGN: dict[str, tuple[Callable[..., Any], Iterable[torch.dtype]]] = {}
_OWN_OPERATORS = torch.library.Library("opcarve", "FRAGMENT")


def _overloads(ops: Iterable[Any]) -> Iterable[OpOverload]:
    """Yield the overloads that `ops` name. An operator without an overload stands for all that return new tensors."""
    for op in ops:
        if isinstance(op, OpOverload):
            yield op
            continue
        for overload in (getattr(op, name) for name in op.overloads()):
            result_types = {str(result.type) for result in schema(overload).returns}
            if result_types == {"Tensor"} and not any(aliased_arguments(overload).values()):
                yield overload


def _admits_value(annotation: Any) -> bool:
    return annotation is Value or any(map(_admits_value, get_args(annotation)))


def _register(
    ops: Iterable[Any],
    function: Callable[..., Any],
    allowed: Iterable[torch.dtype],
    table: dict[OpOverload, Lowering] = LOWERINGS,
) -> None:
    parameters = inspect.signature(function).parameters
    # `pointwise` wraps a function in one that takes `out`, and the other parameters are those of the wrapped one.
    wants_result = "out" in inspect.signature(function, follow_wrapped=False).parameters
    result_is_optional = "out" in parameters and parameters["out"].annotation == Result | None
    for op in _overloads(ops):
        assert op not in table, f"{op} has two lowerings"
        table[op] = Lowering(
            op=op,
            function=function,
            dtypes=frozenset(allowed),
            arity=sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters.values()),
            wants_result=wants_result,
            takes_values=tuple(_admits_value(parameter.annotation) for parameter in parameters.values()),
            finds_sizes=result_is_optional or not wants_result,
        )


def lowers(*ops: Any, dtypes: Iterable[torch.dtype] = dtypes.ALL) -> Callable[[Function], Function]:
    """Declare a lowering from tensors to tensors."""

    def register(function: Function) -> Function:
        _register(ops, function, dtypes)
        return function

    return register


def lowers_foreign(name: str, dtypes: Iterable[torch.dtype] = dtypes.ALL) -> Callable[[Function], Function]:
    """Declare the lowering of a `library::operator` that may not exist, until a model imports its library or at all."""

    def register(function: Function) -> Function:
        _FOREIGN[name] = function, dtypes
        return function

    return register


def adopt_foreign_operators() -> None:
    """Register the lowerings of those foreign operators that have come to exist."""
    for name, (function, allowed) in _FOREIGN.items():
        library, operator_name = name.split("::")
        operator = getattr(getattr(torch.ops, library), operator_name, None)
        if operator and operator.default not in LOWERINGS:
            _register([operator.default], function, allowed)


def lowers_complex(*ops: Any) -> Callable[[Function], Function]:
    """Declare the lowering of calls that take or give complex numbers. It has a `Complex` for each such tensor."""

    def register(function: Function) -> Function:
        _register(ops, function, dtypes.C_TYPES, COMPLEX_LOWERINGS)
        return function

    return register


def rewrites(*ops: Any) -> Callable[[Function], Function]:
    """Declare an operator in terms of others, as PyTorch code. A call for which it gives NotImplemented stays."""

    def register(function: Function) -> Function:
        REWRITES.update(dict.fromkeys(_overloads(ops), function))
        return function

    return register


def replaces(op: OpOverload) -> Callable[[Function], Function]:
    """Declare a rewrite that applies before the graph is made functional, so that what `op` may write is not state."""

    def register(function: Function) -> Function:
        REPLACEMENTS[op] = function
        return function

    return register


def own_operator(name: str, *, like: Callable[..., Any], random: bool = False) -> Callable[[Function], Function]:
    """Define `torch.ops.opcarve.NAME` for rewrites to call. `like` gives an empty result of the right type.

    The function is the operator's meaning, by which constants are folded and failed builds are examined.
    """

    def register(function: Function) -> Function:
        tags = (torch.Tag.nondeterministic_seeded,) if random else ()
        _OWN_OPERATORS.define(name + torch.library.infer_schema(function, mutates_args=()), tags=tags)
        _OWN_OPERATORS.impl(name, function, "CompositeExplicitAutograd")
        _OWN_OPERATORS.impl(name, torch.library.fallthrough_kernel, "Autograd")  # Its body has the gradients.
        torch.library.register_fake(f"opcarve::{name}", like, lib=_OWN_OPERATORS)
        return function

    return register


def common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """Return the dtype to which eager promotes the first and the last operand, in which a scalar counts for less."""

    def stand_in(operand: Any) -> Any:
        if isinstance(operand, Buffer):
            return torch.empty((1,) * min(operand.rank, 1), dtype=operand.dtype)
        if isinstance(operand, Value):
            return torch.ones((), dtype=operand.dtype).item()
        return operand if isinstance(operand, int | float) else 1

    return torch.result_type(stand_in(operands[0]), stand_in(operands[-1]))


def pointwise(*ops: Any, dtypes: Iterable[torch.dtype] = dtypes.ALL) -> Callable[[Function], Function]:
    """Declare a lowering from elements to an element.

    Parameters annotated `Value` arrive broadcast and promoted as eager promotes them; the others arrive as they are.
    """

    def register(function: Function) -> Function:
        annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

        @functools.wraps(function)
        def lowering(*arguments: Any, out: Result) -> Buffer:
            return _map_elements(function, list(zip(annotations, arguments, strict=False)), out)

        _register(ops, lowering, dtypes)
        return function

    return register


def _map_elements(function: Callable[..., Value], arguments: list[tuple[Any, Any]], out: Result) -> Buffer:
    """Apply a pointwise function to every element. Each argument comes with its parameter's annotation."""
    operands = [argument for annotation, argument in arguments if annotation in _PROMOTED and argument is not None]
    is_comparison = out.dtype == torch.bool and bool(operands)
    promoted = common_dtype(operands) if is_comparison else out.dtype

    def read(annotation: Any, argument: Any, index: Sequence[Index]) -> Any:
        if argument is None or annotation not in (*_PROMOTED, Condition):
            return argument
        value = broadcast(argument, index) if isinstance(argument, Buffer) else argument
        if annotation == Condition:
            return constant(value, torch.bool)
        # As in eager, arithmetic on 16-bit floats does not round a scalar to 16 bits first, and a comparison does.
        if is_comparison or (isinstance(argument, Buffer) and argument.rank):
            value = constant(value, promoted)
        return constant(value, dtypes.computed_in(promoted))

    def element(*index: Index) -> Value:
        return function(*(read(annotation, argument, index) for annotation, argument in arguments)).to(out.dtype)

    return compute(out.shape, element)
