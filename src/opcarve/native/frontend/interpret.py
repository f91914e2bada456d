"""Walk a decomposed graph: fold what is constant, lower the rest, and note every node that is refused."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from opcarve.capture.graph.calls import Call, is_random, op_name
from opcarve.common.torch_private.graphs import OpOverload, named_arguments, pytree
from opcarve.common.torch_private.symbolic_sizes import depends_on_data
from opcarve.errors import first_line
from opcarve.native.frontend.constant_uses import ConstantUse, constant_use_of
from opcarve.native.frontend.decompose import call_behind, why_no_kernel
from opcarve.native.frontend.draws import Draws
from opcarve.native.frontend.quantization_points import QuantizationPoint, model_quantization_points
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.ir import dtypes, pairs, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, add, assign, derive_from, origin, pinned_copy
from opcarve.native.ir.constants import known
from opcarve.native.ir.data_sizes import new_size, require_equal, set_size
from opcarve.native.ir.index import UNBOUNDED, DataSize, Symbolic
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.pairs import Complex
from opcarve.native.ir.program import Jump, Label, Program
from opcarve.native.ir.values import Value, count
from opcarve.native.lowering import LOWERINGS
from opcarve.native.lowering.complex_numbers import lowering_for
from opcarve.native.lowering.distributions import RANDOM_BITS
from opcarve.native.lowering.registry import Result

aten = torch.ops.aten

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_NO_EFFECT = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}
_NOT_DRAWN = (
    "this random call is not supported; call model.eval() first, leave out a generator of its own, "
    "or make the numbers an input"
)
_LAYOUT_QUERIES = {aten.sym_storage_offset.default, aten.sym_stride.int}
_SIZE_QUERIES = {aten.sym_size.int, aten.sym_numel.default}


def check_type(traced: torch.Tensor) -> None:
    if traced.device.type != "cpu":
        raise Unsupported(f"a tensor is on {traced.device.type}, not on the CPU")
    if traced.layout != torch.strided or traced.is_nested:
        raise Unsupported("sparse and nested tensors are not supported")
    if traced.dtype not in dtypes.C_TYPES:
        raise Unsupported(f"{dtypes.name_of(traced.dtype)} is not supported")


class _Refused:
    """Stands for the result of a refused node whose type is beyond the IR, so that later calls are judged too."""


class Interpreter:
    """A value is a torch.Tensor or a number while it is known, and a Buffer, an index or a Value after that."""

    def __init__(self, program: Program, sizes: Sizes, calls: Sequence[Call], draws: Draws) -> None:
        self.program, self.sizes, self.calls, self.draws = program, sizes, calls, draws
        self.constant_uses: list[ConstantUse] = []
        self.quantization_points: list[QuantizationPoint] = []
        self.derived: dict[Call, dict[str, None]] = {}
        """For each call, the operators that it became and that run at run time."""
        self.refusals: dict[Call | None, str] = {}
        self.nodes: dict[Buffer, Node] = {}
        """The node whose value a buffer is."""
        self._outermost: Graph | None = None

    def run(self, module: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        self._outermost = self._outermost or module.graph
        readers = {node: len(node.users) for node in module.graph.nodes}
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._call(node, *map_arg((node.args, node.kwargs), values.__getitem__))
                if isinstance(values[node], Buffer):
                    self.nodes.setdefault(values[node], node)
                for source in node.all_input_nodes:
                    readers[source] -= 1
                    if not readers[source]:
                        del values[source]
        return list(pytree.tree_leaves(map_arg(module.graph.output_node().args[0], values.__getitem__)))

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        call = call_behind(node, self.calls)
        derive_from(Origin(call.op, call.site) if call else None)
        try:
            return self._evaluate(node, call, args, kwargs)
        except Unsupported as refusal:
            name = op_name(node.target)
            own = call is None or name == call.op or is_random(node) or not isinstance(node.target, OpOverload)
            self.refusals.setdefault(call, str(refusal) if own else f"needs {name}: {refusal}")
            return self.stand_in(node.meta.get("val"))

    def stand_in(self, traced: Any) -> Any:
        if isinstance(traced, list | tuple):
            return [self.stand_in(each) for each in traced]
        self.sizes.symbols |= {symbol: new_size(0, UNBOUNDED) for symbol in self.sizes.open_in(traced)}
        if isinstance(traced, _SYMBOLIC):
            self.sizes.stand_in(traced)
        try:
            return Buffer(self.result(traced).shape, traced.dtype) if isinstance(traced, torch.Tensor) else traced
        except Unsupported:
            return _Refused()

    def result(self, traced: torch.Tensor, source: Any = None) -> Result:
        check_type(traced)
        return Result(tuple(self.sizes.index(size) for size in traced.shape), traced.dtype, source)

    def _evaluate(self, node: Node, call: Call | None, args: Any, kwargs: Any) -> Any:
        target, traced = node.target, node.meta.get("val")
        if target is operator.getitem:
            return args[0][args[1]] if isinstance(args[0], list | tuple) else self.stand_in(traced)
        if target in _NO_EFFECT:
            return None
        if target in _LAYOUT_QUERIES and depends_on_data(traced):
            self.sizes.note_layout(traced)
            return traced
        if (
            target is aten._assert_scalar.default
            and isinstance(args[0], _SYMBOLIC)
            and self.sizes.is_of_layout(args[0])
        ):
            return None
        if target is torch.ops.higher_order.cond:
            return self._cond(traced, *args)
        if target is torch.ops.higher_order.while_loop:
            return self._while(*args)
        if not isinstance(target, OpOverload) or target in _SIZE_QUERIES:
            if isinstance(traced, (*_SYMBOLIC, int, float)):
                return traced
            if target is torch.ops.higher_order.with_effects:  # A check, such as linalg's; it passes a token along.
                return [None, *pytree.tree_leaves([self._apply(node, call, args[1], args[2:], kwargs, None)])]
            raise Unsupported("no native kernel")
        if is_random(node):
            return self._draw(node, call)
        return self._apply(node, call, target, args, kwargs, traced)

    def _draw(self, node: Node, call: Call | None) -> Buffer:
        if call and "dropout" in call.op and not self.draws.allow_dropout:
            raise Unsupported("dropout is on, and so random; call model.eval() first")
        if node.target is not RANDOM_BITS:
            raise Unsupported(_NOT_DRAWN)
        if node.graph is not self._outermost:
            raise Unsupported("random numbers in a branch or a loop are not supported; draw them before it")
        if call:
            self.derived.setdefault(call, {})[op_name(node.target)] = None
        return self.draws.bits(self.result(node.meta["val"]).shape)

    def _apply(self, node: Node, call: Call | None, op: OpOverload, args: Any, kwargs: Any, traced: Any) -> Any:
        expected = [each for each in pytree.tree_leaves(traced) if isinstance(each, torch.Tensor)]
        self._read_sizes(op, args, kwargs, expected)
        args, kwargs = pytree.tree_map_only(_SYMBOLIC, self.sizes.scalar, (args, kwargs))
        leaves = pytree.tree_leaves((args, kwargs))
        if not any(isinstance(leaf, Buffer | Complex | Symbolic | Value | _Refused) for leaf in leaves):
            return self._fold(op, args, kwargs, traced)
        if (lowering := lowering_for(op, pytree.tree_leaves([leaves, traced]))) is None:
            raise Unsupported(why_no_kernel(node))
        for source in pytree.tree_leaves([each.meta.get("val") for each in node.all_input_nodes]):
            if isinstance(source, torch.Tensor):
                self.result(source)
        arguments = pytree.tree_map(self.operand, named_arguments(op, args, kwargs))
        first = node.all_input_nodes[0].meta.get("val") if node.all_input_nodes else None
        results = [None if self.sizes.open_in(each) else self.result(each, first) for each in expected]
        steps_before = len(self.program.steps)
        made = lowering(arguments, results[0] if results else None)
        if op is node.target and (use := constant_use_of(node, leaves, self.program.steps[steps_before:])):
            self.constant_uses.append(use)
        self.quantization_points += model_quantization_points(node, self.program.steps[steps_before:])
        if call:
            self.derived.setdefault(call, {})[op_name(op)] = None
        if isinstance(made, Value):
            self.sizes.bind(traced, made)
            return traced
        if made is None:
            return None
        buffers = [
            self._conform(each, like) if each else _Refused()
            for each, like in zip(pytree.tree_leaves(made), expected, strict=True)
        ]
        return buffers if isinstance(made, list) else buffers[0]

    def _read_sizes(self, op: OpOverload, args: Any, kwargs: Any, expected: Sequence[torch.Tensor]) -> None:
        """Make sizes of the numbers from `item()` that are in the result's shape, or where the lowering needs one."""
        if not self.sizes.scalars:
            return
        closed = (each for each in expected if not each.is_nested and not self.sizes.open_in(each))
        needed = [size for each in closed for size in each.shape]
        if op in LOWERINGS:
            given = zip(named_arguments(op, args, kwargs).values(), LOWERINGS[op].takes_values, strict=False)
            needed += pytree.tree_leaves([argument for argument, takes_value in given if not takes_value])
        for size in needed:
            if isinstance(size, torch.SymInt):
                self.sizes.index(size)

    def _conform(self, made: Buffer | Complex, traced: torch.Tensor) -> Buffer | Complex:
        """Hold a lowering to the type that torch traced, and take torch's spelling of its dynamic sizes."""
        if self.sizes.open_in(traced):
            self.sizes.settle(traced, made)
        result = self.result(traced)
        if isinstance(made, Complex):
            return made.map(
                lambda part: views.convert(views.with_traced_shape(part, result.shape), result.dtype.to_real())
            )
        if made.shape != result.shape:
            made = views.with_traced_shape(made, result.shape)
        return views.convert(made, result.dtype)

    def _fold(self, op: OpOverload, args: Any, kwargs: Any, traced: Any) -> Any:
        try:
            with torch.no_grad():
                value = op(*args, **kwargs)
        except Exception as error:
            raise Unsupported(f"it fails on the model's constants: {first_line(error)}") from error
        for symbolic, real in zip(pytree.tree_leaves(traced), pytree.tree_leaves(value), strict=False):
            self.sizes.settle(symbolic, real)
        self._note_scales(op, args, value)
        return value

    def _note_scales(self, op: OpOverload, args: Any, value: Any) -> None:
        """What is computed from a dequantised constant may still be levels of its scales. A pass will see."""
        noted = self.program.dequantised
        if op is torch.ops.opcarve.dequantize.default:
            noted[value] = args[1]
        elif isinstance(value, torch.Tensor) and (sources := [x for x in args if torch.is_tensor(x) and x in noted]):
            noted[value] = noted[sources[0]]

    def operand(self, value: Any) -> Any:
        if isinstance(value, _Refused):
            raise Unsupported("its input has no native form")
        if isinstance(value, torch.Tensor):
            check_type(value)
            return pairs.known_pairs(value) if value.is_complex() else known(value)
        if isinstance(value, Buffer) and value.dtype.is_complex:
            return pairs.split(value)
        return self.sizes.scalar(value) if isinstance(value, _SYMBOLIC) else value

    def tensor(self, value: Any) -> Buffer:
        """A tensor or a number as a buffer."""
        value = self.operand(value)
        if isinstance(value, Buffer | Complex):
            return value if isinstance(value, Buffer) else pairs.joined(value)
        numeric = torch.bool if isinstance(value, bool) else torch.float64 if isinstance(value, float) else torch.int64
        return views.filled((), value, value.dtype if isinstance(value, Value) else numeric)

    def _tensors(self, values: Sequence[Any]) -> list[Buffer]:
        if not all(isinstance(value, torch.Tensor | Buffer | Complex) for value in values):
            raise Unsupported("control flow that carries anything but tensors is not supported")
        return [self.tensor(value) for value in values]

    def _cond(
        self, traced: Any, predicate: Any, then: GraphModule, otherwise: GraphModule, operands: Any
    ) -> list[Buffer]:
        own, skip, end = origin(), Label(), Label()
        if not all(isinstance(each, torch.Tensor) for each in traced):
            raise Unsupported("control flow that carries anything but tensors is not supported")
        own_sizes = {symbol: new_size(0, UNBOUNDED) for each in traced for symbol in self.sizes.open_in(each)}
        self.sizes.symbols |= own_sizes
        results = [Buffer(self.result(each).shape, each.dtype, pinned=True) for each in traced]
        add(Jump(skip, pinned_copy(self.tensor(predicate), torch.bool)))
        for body, steps in ((then, (Jump(end), skip)), (otherwise, (end,))):
            with self.sizes.branch():
                values = self._tensors(self.run(body, operands))
            derive_from(own)
            for result, value in zip(results, values, strict=True):
                for size, length in zip(result.shape, value.shape, strict=True):
                    if isinstance(size, DataSize) and size in own_sizes.values():
                        set_size(size, count(length), check=False)
                    else:
                        require_equal(size, length)
                assign(result, value)
            for step in steps:
                add(step)
        return results

    def _while(self, condition: GraphModule, body: GraphModule, initial: Any, operands: Any) -> list[Buffer]:
        own, start, end = origin(), Label(), Label()
        carried = [pinned_copy(each) for each in self._tensors(initial)]
        add(start)
        (proceed,) = self.run(condition, [*carried, *operands])
        add(Jump(end, pinned_copy(self.tensor(proceed), torch.bool)))
        with self.sizes.branch():
            values = self._tensors(self.run(body, [*carried, *operands]))
        derive_from(own)
        overwrite(list(zip(carried, values, strict=True)))
        add(Jump(start))
        add(end)
        return carried


def overwrite(changes: Sequence[tuple[Buffer, Buffer]]) -> None:
    """Give each target its new value. All are computed first, since one may depend on another's old value."""
    staged = [
        (target, value if value.pinned and value not in dict(changes) else pinned_copy(value))
        for target, value in changes
    ]
    for target, value in staged:
        assign(target, value)
