"""Gives each call a handler, partitions the calls and prepares the partitions, until no handler gives calls back."""

import logging
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node, map_arg

from opcarve.capture.graph.calls import Call, calls_of, op_name
from opcarve.capture.graph.signature import changed_placeholders, user_inputs, user_outputs, weights
from opcarve.capture.partition import Partition
from opcarve.common.records.plan import PlannedCall, PlannedPiece, RunPlan
from opcarve.common.records.verdicts import Site, Verdict
from opcarve.errors import InputError, OpcarveError, UnservedError, cause_of
from opcarve.operators.execution.aliasing import Aliases, AliasGroup
from opcarve.operators.execution.partition import group_by_handler, has_effects
from opcarve.operators.execution.revise import REVISED_FROM, log_revisions
from opcarve.operators.plan import Assignment, Declined, Executes, Options, Plan, Runner, make_plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """A prepared partition has the runner that its handler made for it."""

    handler: str
    partition: Partition
    runner: Runner
    keeps_aliases: bool
    """This is the handler's attribute, which `Executes` describes."""


class _Replan(Exception):
    """Some calls were taken from their handler, so planning starts over."""


def handler_failure(handler: str, op: str, site: Site, error: Exception) -> InputError:
    """Return the error for what a handler raised on the partition whose first call is `op` at `site`."""
    cause = f"handler {handler!r} raised on the partition that starts with {op} at {site}: {cause_of(error)}"
    return InputError(f"{cause}; correct the inputs, or leave it out of the handlers")


def _is_size_arithmetic(node: Node) -> bool:
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return (
        is_number
        and node.op == "call_function"
        and op_name(node.target).startswith("python::")
        and node.target is not operator.getitem
    )


def _outermost(call: Call) -> Call:
    return _outermost(call.parent) if call.parent else call


class Planner:
    """The planner shares one program out among ordered handlers, which it knows by name. `settle` does the work."""

    def __init__(
        self,
        program: ExportedProgram,
        handlers: Mapping[str, Executes],
        options: Options,
        escaping: bool,
        *,
        shares_state: bool = False,
    ) -> None:
        """`escaping` says that the caller may write to the outputs, so those that are views must stay views.

        If the program `shares_state` with other graphs, no handler may keep the state for itself.
        """
        self.program = program
        self._handlers = handlers
        self._options = options
        self._escaping = escaping
        self._calls = calls_of(program)
        log_revisions(self._calls)
        self._calls_by_node: dict[Node, list[Call]] = {}
        """For each call of the main graph, it holds that call and then those in its bodies."""
        for call in self._calls:
            self._calls_by_node.setdefault(_outermost(call).node, []).append(call)
        self._aliases = Aliases(program.graph)
        self._verdicts: dict[tuple[str, Node], Verdict] = {}
        self._prepared: dict[Any, Prepared] = {}

        specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
        changed = changed_placeholders(program)
        stored = {
            node: torch.empty(0) if specs[node].kind is InputKind.TOKEN else value
            for node, value in weights(program).items()
        }
        self.state = {node: value for node, value in stored.items() if node in changed}
        """It holds the first values of the buffers that the model changes."""
        self.state_names = {node: str(specs[node].target) for node in self.state}
        self.constants = {node: value for node, value in stored.items() if node not in changed}
        """It holds the weights that never change, and what has been folded from them."""
        self._handler_may_keep_state = not (shares_state and self.state)

    def settle(self) -> tuple[RunPlan, list[Prepared]]:
        """Return the plan and its partitions, ready to run. Raise UnservedError if no handler takes some calls."""
        while True:
            assignments = self._assign()
            try:
                prepared = [self._prepare(name, partition) for name, partition in self._partitions(assignments)]
            except _Replan:
                continue
            return self._record(assignments, prepared), prepared

    def _keeps_aliases(self, name: str) -> bool:
        return bool(getattr(self._handlers[name], "keeps_aliases", False))

    def _compiles_weights(self, name: str) -> bool:
        return bool(getattr(self._handlers[name], "compiles_weights", False))

    def _assign(self) -> dict[Node, Assignment]:
        """Give each call of the main graph to the first handler that accepts it and has not given it back."""
        assignments = {}
        for node, calls in self._calls_by_node.items():
            verdicts = []
            for name in self._handlers:
                verdict = self._verdict(name, node)
                verdicts.append((name, verdict))
                if verdict.ok:
                    break
            assignments[node] = Assignment(calls[0], tuple(verdicts))
        if gaps := Plan(tuple(assignments.values())).gaps():
            raise UnservedError(gaps)
        return assignments

    def _verdict(self, name: str, node: Node) -> Verdict:
        if (name, node) not in self._verdicts:
            self._verdicts[name, node] = self._ask(name, node)
        return self._verdicts[name, node]

    def _ask(self, name: str, node: Node) -> Verdict:
        """Return a handler's verdict on a call. Control flow goes to it whole, so it must accept every call inside."""
        outer, *inner = make_plan(self._calls_by_node[node], [self._handlers[name]], self._options).assignments
        deciding = next((assignment for assignment in reversed(inner) if assignment.handler is None), outer)
        if deciding.verdict.status == "unknown" and self._compiles_weights(name) and not has_effects(node):
            # Some other call hid the whole model from the compiler. It will give back what it cannot take.
            return Verdict("supported")
        if deciding is not outer:
            return Verdict("unsupported", reason=f"{deciding.call.op} inside it: {deciding.verdict.reason}")
        return outer.verdict

    def _decline(self, name: str, node: Node, reason: str) -> None:
        """Take a call from a handler that had accepted it."""
        while node not in self._calls_by_node:
            node = node.all_input_nodes[0]  # It picks one of a call's results.
        self._verdicts[name, node] = Verdict("unsupported", "converted", reason)

    def _owners(self, assignments: Mapping[Node, Assignment]) -> dict[Node, str]:
        """Return the handler of each node that runs in every call. What a compiler would fold is left out."""
        owners: dict[Node, str] = {}
        for node in self.program.graph.nodes:
            if node.op != "call_function":
                continue
            if node in assignments:
                name = str(assignments[node].handler)
                follows_from_constants = assignments[node].call.constant and owners.keys().isdisjoint(
                    node.all_input_nodes
                )
                if not (follows_from_constants and self._compiles_weights(name) and self._may_fold(node)):
                    owners[node] = name
            elif node.all_input_nodes[0] in owners:  # It picks one of a call's results, and goes with that call.
                owners[node] = owners[node.all_input_nodes[0]]
        return owners

    def _may_fold(self, node: Node) -> bool:
        """Return whether a constant call may be computed once: nothing writes to its memory, and it is no output."""
        group = self._aliases.group[node]
        is_returned = any(user.op == "output" for member in group for user in member.users)
        return not is_returned and not has_effects(node) and group not in self._aliases.written

    def _constant_value(self, node: Node) -> Any:
        if node not in self.constants:
            args, kwargs = map_arg((node.args, node.kwargs), self._constant_value)
            with torch.no_grad():
                self.constants[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return self.constants[node]

    def _partitions(self, assignments: Mapping[Node, Assignment]) -> list[tuple[str, Partition]]:
        """Return each partition with its handler, in order. Raise _Replan if aliasing keeps some calls out of one."""
        owners = self._owners(assignments)
        groups = group_by_handler(owners, self._aliases)
        done: set[Node] = set()
        partitions = []
        for name, nodes in groups:
            done.update(nodes)
            is_whole = len(groups) == 1 and self._handler_may_keep_state and self._compiles_weights(name)
            if not self._keeps_aliases(name) and (self._escaping or not is_whole):
                self._refuse_hazards(name, nodes, done)
            if is_whole:
                inputs, outputs = tuple(user_inputs(self.program)), tuple(user_outputs(self.program))
                return [(name, Partition(self._calls, tuple(nodes), inputs, outputs, {}, self.program, whole=True))]
            partition = self._partition(name, nodes, owners, done)
            if not self._is_idle(partition):
                partitions.append((name, partition))
        return partitions

    def _refuse_hazards(self, name: str, nodes: list[Node], done: set[Node]) -> None:
        hazards = list(self._aliases.hazards(nodes, done, self._escaping))
        for node, reason in hazards:
            self._decline(name, node, reason)
        if hazards:
            raise _Replan

    def _gather(
        self, name: str, nodes: Iterable[Node], owners: Mapping[Node, str]
    ) -> tuple[tuple[Node, ...], tuple[Node, ...], dict[Node, Any]]:
        """Return a partition's members, inputs and weights.

        Besides `nodes`, the members are what it works out for itself: attributes, arithmetic on sizes, and for a
        compiler the calls that it folds.
        """
        members: dict[Node, None] = {}
        inputs: dict[Node, None] = {}
        constants: dict[Node, Any] = {}

        def include(node: Node) -> None:
            for source in node.all_input_nodes:
                if source in members:
                    continue
                is_folded = source.op == "call_function" and source not in owners
                if (
                    source.op == "get_attr"
                    or _is_size_arithmetic(source)
                    or (is_folded and self._compiles_weights(name))
                ):
                    include(source)
                elif is_folded or (source.op == "placeholder" and source in self.constants):
                    constants[source] = self._constant_value(source)
                else:
                    inputs[source] = None
            members[node] = None

        for node in nodes:
            include(node)
        return tuple(members), tuple(inputs), constants

    def _partition(self, name: str, nodes: list[Node], owners: Mapping[Node, str], done: set[Node]) -> Partition:
        """Return the partition of `nodes`. `done` holds them and all that ran before."""
        aliases = self._aliases
        members, inputs, constants = self._gather(name, nodes, owners)
        outputs = [node for node in nodes if any(user not in done for user in node.users)]
        if len(done) < len(owners):
            # A later partition works a size out again from its terms, so those must reach it.
            terms = [
                node for node in nodes if not _is_size_arithmetic(node) and any(map(_is_size_arithmetic, node.users))
            ]
            outputs += [term for term in terms if term not in outputs]
        written_inputs = []
        if not self._keeps_aliases(name):
            written = set[AliasGroup]().union(*(aliases.writes[node] for node in nodes))
            written_inputs = [node for node in inputs if aliases.group[node] in written]
        outputs += [node for node in written_inputs if aliases.live_after(aliases.group[node], done).difference(nodes)]
        calls = tuple(call for node in members for call in self._calls_by_node.get(node, ()))
        return Partition(calls, members, inputs, tuple(outputs), constants, self.program, frozenset(written_inputs))

    def _is_idle(self, partition: Partition) -> bool:
        """Return whether running the partition would make no difference."""
        asserts = any("assert" in call.op and call.op != "aten::_assert_tensor_metadata" for call in partition.calls)
        acts = any(
            self._aliases.writes.get(node) or has_effects(node) for node in partition.nodes if node.op != "get_attr"
        )
        return not (partition.outputs or asserts or acts)

    def _prepare(self, name: str, partition: Partition) -> Prepared:
        """Have the handler prepare a partition, once. Raise _Replan if it gives calls back."""
        key = name, partition.nodes, partition.outputs
        if key not in self._prepared:
            try:
                runner = self._handlers[name].prepare(partition, self._options)
            except Declined as refusal:
                log.info("%s gives calls back: %s", name, refusal)
                for node in self._given_back(name, partition, refusal):
                    self._decline(name, node, str(refusal))
                raise _Replan from refusal
            except OpcarveError:
                raise
            except Exception as error:
                first_call = partition.calls[0]
                raise handler_failure(name, first_call.op, first_call.site, error) from error
            self._prepared[key] = Prepared(name, partition, runner, self._keeps_aliases(name))
        return self._prepared[key]

    def _given_back(self, name: str, partition: Partition, refusal: Declined) -> list[Node]:
        """Return the calls that a refusal names. If that would change nothing, return all of the partition's."""
        named = {_outermost(call).node for call in refusal.calls}.intersection(partition.nodes)
        still_accepted = [node for node in named if self._verdict(name, node).ok]
        return still_accepted or [node for node in partition.nodes if node in self._calls_by_node]

    def _record(self, assignments: Mapping[Node, Assignment], prepared: list[Prepared]) -> RunPlan:
        """Return the plan as users see it. A call that several partitions repeat counts for the first."""
        partition_of: dict[Call, int] = {}
        for index, ready in enumerate(prepared):
            for call in ready.partition.calls:
                partition_of.setdefault(call, index)
        calls = []
        for call in self._calls:
            *refusals, (handler, _) = assignments[_outermost(call).node].verdicts
            declined = {name: verdict.reason for name, verdict in refusals}
            revised_from = call.node.meta.get(REVISED_FROM)
            calls.append(PlannedCall(call.op, call.site, handler, partition_of.get(call), declined, revised_from))
        call_counts = Counter(partition_of.values())
        partitions = tuple(PlannedPiece(ready.handler, call_counts[index]) for index, ready in enumerate(prepared))
        return RunPlan(tuple(self._handlers), tuple(calls), partitions)
