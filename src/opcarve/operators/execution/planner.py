"""Give each call a handler, group the calls, and prepare the groups; again for whatever a handler gives back."""

import logging
import operator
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
from opcarve.common.records.verdicts import Verdict
from opcarve.errors import InputError, OpcarveError, UnservedError, cause_of
from opcarve.operators.execution.aliasing import Aliases
from opcarve.operators.execution.partition import has_effects, partition
from opcarve.operators.execution.revise import REVISED_FROM, log_revisions
from opcarve.operators.plan import Assignment, Declined, Executes, Options, Plan, Runner, make_plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    handler: str
    piece: Partition
    runner: Runner


def _is_size_arithmetic(node: Node) -> bool:
    number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return (
        number
        and node.op == "call_function"
        and op_name(node.target).startswith("python::")
        and node.target is not operator.getitem
    )


def _outermost(call: Call) -> Call:
    return _outermost(call.parent) if call.parent else call


class Planner:
    def __init__(
        self,
        program: ExportedProgram,
        handlers: Mapping[str, Executes],
        options: Options,
        escaping: bool,
        *,
        shares_state: bool = False,
    ) -> None:
        """If it `shares_state` with other graphs, no handler may keep the state for itself."""
        self.program, self.handlers, self._options, self._escaping = program, handlers, options, escaping
        self._calls = calls_of(program)
        log_revisions(self._calls)
        self._families: dict[Node, list[Call]] = {}
        """Each call of the main graph, and then the calls in its bodies."""
        for call in self._calls:
            self._families.setdefault(_outermost(call).node, []).append(call)
        self._aliases = Aliases(program.graph)
        self._verdicts: dict[tuple[str, Node], Verdict] = {}
        self._prepared: dict[Any, Prepared] = {}

        specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
        changed = changed_placeholders(program)
        stored = {
            node: torch.empty(0) if specs[node].kind is InputKind.TOKEN else value
            for node, value in weights(program).items()
        }
        self.state = {n: v for n, v in stored.items() if n in changed}
        """The first values of the buffers that the model changes."""
        self.state_names = {node: str(specs[node].target) for node in self.state}
        self._may_be_whole = not (shares_state and self.state)
        self.known = {node: value for node, value in stored.items() if node not in self.state}

    def _verdict(self, name: str, node: Node) -> Verdict:
        """Control flow goes to a handler whole, so it must accept every call inside."""
        if (name, node) not in self._verdicts:
            answers = make_plan(self._families[node], [self.handlers[name]], self._options).assignments
            refused = next((each for each in reversed(answers) if each.handler is None), answers[0])
            verdict = refused.verdicts[0][1]
            if verdict.status == "unknown" and self._has(name, "compiles_weights") and not has_effects(node):
                # Some other call hid the whole model from the compiler. It will give back what it cannot take.
                verdict = Verdict("supported")
            elif refused is not answers[0]:
                verdict = Verdict("unsupported", reason=f"{refused.call.op} inside it: {verdict.reason}")
            self._verdicts[name, node] = verdict
        return self._verdicts[name, node]

    def _assign(self) -> dict[Node, Assignment]:
        assignments = {}
        for node, family in self._families.items():
            verdicts = []
            for name in self.handlers:
                verdicts.append((name, self._verdict(name, node)))
                if verdicts[-1][1].ok:
                    break
            assignments[node] = Assignment(family[0], tuple(verdicts))
        if gaps := Plan(tuple(assignments.values())).gaps():
            raise UnservedError(gaps)
        return assignments

    def _decline(self, name: str, nodes: Iterable[Node], reason: str) -> None:
        for node in nodes:
            while node not in self._families:
                node = node.all_input_nodes[0]  # It picks one of a call's results.
            self._verdicts[name, node] = Verdict("unsupported", "converted", reason)

    def _has(self, name: str, trait: str) -> bool:
        return bool(getattr(self.handlers[name], trait, False))

    def _owners(self, assignments: Mapping[Node, Assignment]) -> dict[Node, str]:
        """The handler of each node that runs in every call. What a compiler would fold is left out."""
        owners: dict[Node, str] = {}
        for node in self.program.graph.nodes:
            if node.op != "call_function":
                continue
            if node not in assignments:
                if source := owners.get(node.all_input_nodes[0]):
                    owners[node] = source
                continue
            call, name = assignments[node].call, str(assignments[node].handler)
            returned = any(u.op == "output" for each in self._aliases.group[node] for u in each.users)
            fixed = call.constant and not has_effects(node) and self._aliases.group[node] not in self._aliases.written
            if returned or not (
                fixed and self._has(name, "compiles_weights") and owners.keys().isdisjoint(node.all_input_nodes)
            ):
                owners[node] = name
        return owners

    def _value(self, node: Node) -> Any:
        if node not in self.known:
            args, kwargs = map_arg((node.args, node.kwargs), self._value)
            with torch.no_grad():
                self.known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return self.known[node]

    def _piece(self, name: str, nodes: list[Node], owners: Mapping[Node, str], done: set[Node]) -> Partition:
        members: dict[Node, None] = {}
        inputs: dict[Node, None] = {}
        held: dict[Node, Any] = {}

        def include(node: Node) -> None:
            for source in node.all_input_nodes:
                folded = source.op == "call_function" and source not in owners
                if source in members:
                    continue
                if (
                    source.op == "get_attr"
                    or _is_size_arithmetic(source)
                    or (folded and self._has(name, "compiles_weights"))
                ):
                    include(source)
                elif folded or (source.op == "placeholder" and source in self.known):
                    held[source] = self._value(source)
                else:
                    inputs[source] = None
            members[node] = None

        for node in nodes:
            include(node)
        outputs = [node for node in nodes if any(user not in done for user in node.users)]
        # Another piece works a size out again from its terms, so those must reach it.
        sizes = [n for n in nodes if not _is_size_arithmetic(n) and any(map(_is_size_arithmetic, n.users))]
        outputs += [node for node in sizes if node not in outputs and len(done) < len(owners)]
        written = set().union(*(self._aliases.writes[node] for node in nodes))
        shielded = [] if self._has(name, "keeps_aliases") else [n for n in inputs if self._aliases.group[n] in written]
        outputs += [n for n in shielded if self._aliases.needed_after(self._aliases.group[n], done).difference(nodes)]
        calls = tuple(call for node in members for call in self._families.get(node, ()))
        return Partition(calls, tuple(members), tuple(inputs), tuple(outputs), held, self.program, frozenset(shielded))

    def _is_idle(self, piece: Partition) -> bool:
        asserts = any("assert" in call.op and call.op != "aten::_assert_tensor_metadata" for call in piece.calls)
        acts = any(self._aliases.writes.get(node) or has_effects(node) for node in piece.nodes if node.op != "get_attr")
        return not (piece.outputs or asserts or acts)

    def _pieces(self, assignments: Mapping[Node, Assignment]) -> list[tuple[str, Partition]] | None:
        """None if some calls had to be taken from their handler."""
        owners, done, pieces = self._owners(assignments), set[Node](), []
        groups = partition(owners, self._aliases)
        for name, nodes in groups:
            done.update(nodes)
            is_whole = len(groups) == 1 and self._may_be_whole and self._has(name, "compiles_weights")
            if (
                not self._has(name, "keeps_aliases")
                and (hazards := list(self._aliases.hazards(nodes, done, self._escaping)))
                and (self._escaping or not is_whole)
            ):
                for node, reason in hazards:
                    self._decline(name, [node], reason)
                return None
            if is_whole:
                ends = tuple(user_inputs(self.program)), tuple(user_outputs(self.program))
                return [(name, Partition(self._calls, tuple(nodes), *ends, {}, self.program, whole=True))]
            if not self._is_idle(piece := self._piece(name, nodes, owners, done)):
                pieces.append((name, piece))
        return pieces

    def _prepare(self, name: str, piece: Partition) -> Prepared | None:
        key = name, piece.nodes, piece.outputs
        if key not in self._prepared:
            try:
                self._prepared[key] = Prepared(name, piece, self.handlers[name].prepare(piece, self._options))
            except Declined as refusal:
                log.info("%s gives calls back: %s", name, refusal)
                named = {_outermost(call).node for call in refusal.calls}.intersection(piece.nodes)
                own = [node for node in piece.nodes if node in self._families]
                self._decline(name, [n for n in named if self._verdict(name, n).ok] or own, str(refusal))
                return None
            except OpcarveError:
                raise
            except Exception as error:
                raise handler_failure(name, f"{piece.calls[0].op} at {piece.calls[0].site}", error) from error
        return self._prepared[key]

    def settle(self) -> tuple[RunPlan, list[Prepared]]:
        while True:
            assignments = self._assign()
            if (pieces := self._pieces(assignments)) is None:
                continue
            prepared = []
            for name, piece in pieces:
                if (ready := self._prepare(name, piece)) is None:
                    break
                prepared.append(ready)
            else:
                return self._record(assignments, prepared), prepared

    def _record(self, assignments: Mapping[Node, Assignment], prepared: list[Prepared]) -> RunPlan:
        calls = []
        numbers = {call: number for number, each in reversed(list(enumerate(prepared))) for call in each.piece.calls}
        for call in self._calls:
            *refusals, (name, _) = assignments[_outermost(call).node].verdicts
            declined = {other: verdict.reason for other, verdict in refusals}
            calls.append(
                PlannedCall(call.op, call.site, name, numbers.get(call), declined, call.node.meta.get(REVISED_FROM))
            )
        pieces = (PlannedPiece(each.handler, sum(c.piece == n for c in calls)) for n, each in enumerate(prepared))
        return RunPlan(tuple(self.handlers), tuple(calls), tuple(pieces))


def handler_failure(name: str, where: str, error: Exception) -> InputError:
    remedy = "correct the inputs, or leave it out of the handlers"
    return InputError(f"handler {name!r} raised on the piece that starts with {where}: {cause_of(error)}; {remedy}")
