"""Walk a decomposed graph: fold what is constant, lower the rest, and note every call that is refused."""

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
from opcarve.native.frontend.control_flow import lower_cond, lower_while
from opcarve.native.frontend.decompose import call_behind, why_no_kernel
from opcarve.native.frontend.draws import Draws
from opcarve.native.frontend.operands import SYMBOLIC_TYPES, Refused, as_operand, traced_result
from opcarve.native.frontend.quantization_points import QuantizationPoint, model_quantization_points
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, derive_from
from opcarve.native.ir.data_sizes import new_size
from opcarve.native.ir.index import UNBOUNDED, Symbolic
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.pairs import Complex
from opcarve.native.ir.program import Program
from opcarve.native.ir.values import Value
from opcarve.native.lowering import LOWERINGS
from opcarve.native.lowering.complex_numbers import lowering_for
from opcarve.native.lowering.distributions import RANDOM_BITS
from opcarve.native.lowering.registry import Result

aten = torch.ops.aten

_NO_EFFECT = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}
_LAYOUT_QUERIES = {aten.sym_storage_offset.default, aten.sym_stride.int}
_UNINITIALISED = {aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default}
"""Folded as they are, these would put whatever this process had in its memory into the weights file."""
_SIZE_QUERIES = {aten.sym_size.int, aten.sym_numel.default}


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Interpreter:
    """Adds the steps of a graph to a program. Use it inside `building(program)`.

    A node's value is a torch.Tensor or a number if it is known while building. Otherwise it is a Buffer or a Complex,
    or one of torch's symbols, which `sizes` translates. Throughout, `traced` is the fake value that torch gave a node.
    """

    def __init__(self, program: Program, sizes: Sizes, calls: Sequence[Call], draws: Draws) -> None:
        self.program = program
        self.sizes = sizes
        self.calls = calls
        self.draws = draws
        # `Lowered` says what each of these five holds.
        self.derived: dict[Call, dict[str, None]] = {}
        self.refusals: dict[Call | None, str] = {}
        self.nodes: dict[Buffer, Node] = {}
        self.constant_uses: list[ConstantUse] = []
        self.quantization_points: list[QuantizationPoint] = []
        self._outermost: Graph | None = None

    def run(self, module: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """Lower a graph on a value for each placeholder, and return the leaves of its result."""
        graph = module.graph
        self._outermost = self._outermost or graph
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        users_left = {node: len(node.users) for node in graph.nodes}
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._evaluate_or_refuse(node, *map_arg((node.args, node.kwargs), values.__getitem__))
                if isinstance(values[node], Buffer):
                    self.nodes.setdefault(values[node], node)
                # A folded constant can be as large as a weight, so each is let go after its last use.
                for source in node.all_input_nodes:
                    users_left[source] -= 1
                    if not users_left[source]:
                        del values[source]
        return list(pytree.tree_leaves(map_arg(graph.output_node().args[0], values.__getitem__)))

    def stand_in(self, traced: Any) -> Any:
        """Return a value of the traced type that no step computes, for an input or the result of a refused node."""
        if isinstance(traced, list | tuple):
            return [self.stand_in(item) for item in traced]
        self.sizes.symbols |= {symbol: new_size(0, UNBOUNDED) for symbol in self.sizes.unbound_symbols(traced)}
        if isinstance(traced, SYMBOLIC_TYPES):
            self.sizes.stand_in(traced)
        if not isinstance(traced, torch.Tensor):
            return traced
        try:
            return Buffer(traced_result(traced, self.sizes).shape, traced.dtype)
        except Unsupported:
            return Refused()

    def _evaluate_or_refuse(self, node: Node, args: Any, kwargs: Any) -> Any:
        call = call_behind(node, self.calls)
        derive_from(Origin(call.op, call.site) if call else None)
        try:
            return self._evaluate(node, call, args, kwargs)
        except Unsupported as refusal:
            name = op_name(node.target)
            is_part_of_call = call is not None and name != call.op and isinstance(node.target, OpOverload)
            reason = f"needs {name}: {refusal}" if is_part_of_call and not is_random(node) else str(refusal)
            self.refusals.setdefault(call, reason)
            return self.stand_in(node.meta.get("val"))

    def _evaluate(self, node: Node, call: Call | None, args: Any, kwargs: Any) -> Any:
        target = node.target
        traced = node.meta.get("val")
        if target is operator.getitem:
            container, key = args
            return container[key] if isinstance(container, list | tuple) else self.stand_in(traced)
        if target in _NO_EFFECT or self._is_assertion_on_layout(target, args):
            return None
        if target in _LAYOUT_QUERIES and depends_on_data(traced):
            self.sizes.note_layout(traced)
            return traced
        if target is torch.ops.higher_order.cond:
            return lower_cond(self.run, self.sizes, traced, *args)
        if target is torch.ops.higher_order.while_loop:
            return lower_while(self.run, self.sizes, *args)
        if not isinstance(target, OpOverload) or target in _SIZE_QUERIES:
            if isinstance(traced, (*SYMBOLIC_TYPES, int, float)):
                return traced  # Arithmetic on sizes: the traced symbol already holds the whole formula.
            if target is torch.ops.higher_order.with_effects:
                # This wraps a check, such as linalg's, and passes a token along before its arguments and results.
                _token, op, *op_args = args
                return [None, *pytree.tree_leaves([self._apply(node, call, op, tuple(op_args), kwargs, None)])]
            raise Unsupported("no native kernel")
        if is_random(node):
            return self._draw(node, call)
        return self._apply(node, call, target, args, kwargs, traced)

    def _is_assertion_on_layout(self, target: Any, args: Any) -> bool:
        if target is not aten._assert_scalar.default:
            return False
        return isinstance(args[0], SYMBOLIC_TYPES) and self.sizes.is_of_layout(args[0])

    def _note_derived(self, call: Call | None, op: Any) -> None:
        if call:
            self.derived.setdefault(call, {})[op_name(op)] = None

    def _draw(self, node: Node, call: Call | None) -> Buffer:
        """Lower a random node. Decomposition has reduced every supported one to `RANDOM_BITS`."""
        if call and "dropout" in call.op and not self.draws.allow_dropout:
            raise Unsupported("dropout is on, and so random; call model.eval() first")
        if node.target is not RANDOM_BITS:
            raise Unsupported(
                "this random call is not supported; call model.eval() first, leave out a generator of its own, "
                "or make the numbers an input"
            )
        if node.graph is not self._outermost:
            raise Unsupported("random numbers in a branch or a loop are not supported; draw them before it")
        self._note_derived(call, node.target)
        return self.draws.bits(traced_result(node.meta["val"], self.sizes).shape)

    def _apply(self, node: Node, call: Call | None, op: OpOverload, args: Any, kwargs: Any, traced: Any) -> Any:
        """Fold an operator whose arguments are all known, and lower any other."""
        self._read_sizes(op, args, kwargs, _tensors_in(traced))
        args, kwargs = pytree.tree_map_only(SYMBOLIC_TYPES, self.sizes.scalar, (args, kwargs))
        leaves = pytree.tree_leaves((args, kwargs))
        if not any(isinstance(leaf, Buffer | Complex | Symbolic | Value | Refused) for leaf in leaves):
            return self._fold(op, args, kwargs, traced)
        lowering = lowering_for(op, pytree.tree_leaves([leaves, traced]))
        if lowering is None:
            raise Unsupported(why_no_kernel(node))
        traced_inputs = [source.meta.get("val") for source in node.all_input_nodes]
        for tensor in _tensors_in(traced_inputs):
            traced_result(tensor, self.sizes)  # It raises if the IR lacks the input's type or one of its sizes.
        arguments = pytree.tree_map(lambda value: as_operand(value, self.sizes), named_arguments(op, args, kwargs))
        expected = self._expected_result(traced, traced_inputs)

        first_step = len(self.program.steps)
        returned = lowering(arguments, expected)
        steps = self.program.steps[first_step:]
        if op is node.target and (use := constant_use_of(node, leaves, steps)):
            self.constant_uses.append(use)
        self.quantization_points += model_quantization_points(node, steps)
        self._note_derived(call, op)
        return self._node_value(returned, traced)

    def _read_sizes(self, op: OpOverload, args: Any, kwargs: Any, traced_results: Sequence[torch.Tensor]) -> None:
        """Turn numbers from `item()` into sizes, where they are in a result's shape or the lowering needs an index."""
        if not self.sizes.scalars:
            return
        needed = [
            size
            for tensor in traced_results
            if not tensor.is_nested and not self.sizes.unbound_symbols(tensor)
            for size in tensor.shape
        ]
        if op in LOWERINGS:
            arguments = zip(named_arguments(op, args, kwargs).values(), LOWERINGS[op].takes_values, strict=False)
            needed += pytree.tree_leaves([argument for argument, takes_value in arguments if not takes_value])
        for size in needed:
            if isinstance(size, torch.SymInt):
                self.sizes.index(size)

    def _expected_result(self, traced: Any, traced_inputs: Sequence[Any]) -> Result | None:
        """Check the type of every result, and return the first's, unless the lowering must find its shape."""
        first_argument = traced_inputs[0] if traced_inputs else None
        results = [
            None if self.sizes.unbound_symbols(tensor) else traced_result(tensor, self.sizes, first_argument)
            for tensor in _tensors_in(traced)
        ]
        return results[0] if results else None

    def _node_value(self, returned: Any, traced: Any) -> Any:
        """Turn what a lowering returned into the node's value."""
        if returned is None:
            return None
        if isinstance(returned, Value):
            self.sizes.bind(traced, returned)
            return traced
        results = [
            self._conform(result, tensor) if result else Refused()
            for result, tensor in zip(pytree.tree_leaves(returned), _tensors_in(traced), strict=True)
        ]
        return results if isinstance(returned, list) else results[0]

    def _conform(self, result: Buffer | Complex, traced: torch.Tensor) -> Buffer | Complex:
        """Give a lowering's result the dtype that torch traced, and torch's formulas for its dynamic sizes."""
        if self.sizes.unbound_symbols(traced):
            self.sizes.bind_results(traced, result)
        expected = traced_result(traced, self.sizes)
        if isinstance(result, Complex):
            part_dtype = expected.dtype.to_real()
            return result.map(lambda part: views.convert(views.with_traced_shape(part, expected.shape), part_dtype))
        if result.shape != expected.shape:
            result = views.with_traced_shape(result, expected.shape)
        return views.convert(result, expected.dtype)

    def _fold(self, op: OpOverload, args: Any, kwargs: Any, traced: Any) -> Any:
        lineages = self.program.lineages
        try:
            with torch.no_grad():
                # This one takes only the shape of its operand, and so is not learned with it.
                value = op(*args, **kwargs) if op is aten.full_like.default else lineages.fold(op, *args, **kwargs)
        except Exception as error:
            raise Unsupported(f"it fails on the model's constants: {first_line(error)}") from error
        if op in _UNINITIALISED:
            value.untyped_storage().fill_(0)
        for traced_leaf, leaf in zip(pytree.tree_leaves(traced), pytree.tree_leaves(value), strict=False):
            self.sizes.bind_results(traced_leaf, leaf)
        self._note_scales(op, args, value)
        return value

    def _note_scales(self, op: OpOverload, args: Any, value: Any) -> None:
        """Remember the scales of a dequantised constant, and pass them on to whatever is folded from it.

        Such a result, a transposition for one, may still be codes times those scales. A later pass tests that.
        """
        scales = self.program.dequantised
        if op is torch.ops.opcarve.dequantize.default:
            scales[value] = args[1]
        elif isinstance(value, torch.Tensor):
            sources = [argument for argument in args if torch.is_tensor(argument) and argument in scales]
            if sources:
                scales[value] = scales[sources[0]]
