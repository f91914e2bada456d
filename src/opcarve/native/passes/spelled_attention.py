"""Finds attention that a model spells out as `softmax(q @ k * scale + bias) @ v`, so that no score is stored."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from opcarve.native.ir.buffers import Load
from opcarve.native.ir.building import assign, building, compute, result_of
from opcarve.native.ir.index import Index, free, interval, loops, positions
from opcarve.native.ir.program import Computation, Map, Program
from opcarve.native.ir.steps import Attention, MatMul, Softmax
from opcarve.native.ir.terms import substitute
from opcarve.native.ir.values import Apply, Constant, Value, apply
from opcarve.native.ir.views import broadcast
from opcarve.native.passes.dataflow import merged_origins


@dataclass(frozen=True, kw_only=True)
class _Score:
    """A _Score is one attention score, matched as `product[index] * scale + bias`."""

    product: MatMul
    index: Sequence[Index]
    scale: float = 1.0
    bias: Value | None = None
    steps: tuple[Computation, ...]
    """The steps that the match covers."""


class _Finder:
    """A _Finder follows values back through the steps that attention could replace."""

    def __init__(self, program: Program) -> None:
        readers = Counter(buffer for step in program.steps for buffer in set(step.reads()))
        self._single_use = {
            step.out: step
            for step in program.computations
            if step.out.role == "temporary" and step.out.dtype == torch.float32
            if readers[step.out] == 1 and not step.out.pinned
        }
        """The steps whose result has one reader. A result with more would have to be stored all the same."""

    def _behind(self, value: Value) -> tuple[Value, tuple[Computation, ...]]:
        """Return the first operation or typed step's element behind a value, and the loops on the way."""
        passed: tuple[Computation, ...] = ()
        while isinstance(value, Load) and isinstance(step := self._single_use.get(value.buffer), Map):
            passed = step, *passed
            value = step.store.value_at(value.index)
        return value, passed

    def _score(self, value: Value) -> _Score | None:
        value, passed = self._behind(value)
        if isinstance(value, Load) and isinstance(product := self._single_use.get(value.buffer), MatMul):
            return _Score(product=product, index=value.index, steps=(product, *passed))
        if not isinstance(value, Apply) or value.name not in ("add", "mul", "div"):
            return None
        orders = [value.operands] if value.name == "div" else [value.operands, value.operands[::-1]]
        for candidate, operand in orders:
            if (inner := self._score(candidate)) is None:
                continue
            inner = replace(inner, steps=inner.steps + passed)
            if value.name == "add":
                return replace(inner, bias=operand if inner.bias is None else inner.bias + operand)
            # A large scale could make a key overflow where its score does not.
            if isinstance(operand, Constant) and 0 < operand.number < math.inf:
                scale = inner.scale * (operand.number if value.name == "mul" else 1 / operand.number)
                bias = None if inner.bias is None else apply(value.name, inner.bias, operand)
                return replace(inner, scale=scale, bias=bias) if scale <= 1 else None
        return None

    def scores_of(self, last: MatMul, index: Sequence[Index]) -> _Score | None:
        """Return the score at (*batch, row, key), if the left operand of `last` is a softmax of one over keys."""
        *_, row, key = index
        probability, passed = self._behind(broadcast(last.left, index))
        if not isinstance(probability, Load):
            return None
        if not isinstance(softmax := self._single_use.get(probability.buffer), Softmax):
            return None
        keys = last.left.shape[-1]
        is_last_axis = softmax.dim in (-1, softmax.x.rank - 1)
        if softmax.logarithm or not is_last_axis or softmax.x.shape[-1:] != (keys,) or interval(keys)[1] < 2:
            return None
        if probability.index[-1] is not key or any(key in free(position) for position in probability.index[:-1]):
            return None
        score = self._score(softmax.x[probability.index])
        if score is None or tuple(score.index[-2:]) != (row, key):
            return None
        if any(free(position) & (free(row) | free(key)) for position in score.index[:-2]):
            return None
        return replace(score, steps=(*score.steps, softmax, *passed, last))


def _has_plain_operands(product: MatMul) -> bool:
    """Return whether both operands are float32 activations that are never empty. A weight has a faster driver."""
    operands = product.left, product.right
    is_filled = all(interval(x.count)[0] > 0 for x in operands)
    return is_filled and product.right.known is None and all(x.dtype == torch.float32 for x in operands)


def _attention(last: MatMul, score: _Score, variables: Sequence[Index]) -> Attention:
    """Add the operands of the attention step that computes the result of `last`, and return that step."""
    first = score.product
    rows, keys = last.left.shape[-2:]
    depth = first.left.shape[-1]

    def head(at: Sequence[Index]) -> tuple[Index, ...]:
        return substitute(tuple(score.index[:-2]), dict(zip(variables[:-2], at, strict=True)))

    query = compute((*last.batch, rows, depth), lambda *i: broadcast(first.left, (*head(i[:-2]), *i[-2:])))
    key = compute((*last.batch, keys, depth), lambda *i: broadcast(first.right, (*head(i[:-2]), i[-1], i[-2])))
    value = compute((*last.batch, *last.right.shape[-2:]), lambda *i: broadcast(last.right, i))
    mask, bias = None, score.bias
    if bias is not None:
        sizes = *last.batch, rows, keys
        shape = [size if variable in bias.free else 1 for variable, size in zip(variables, sizes, strict=True)]
        mask = compute(shape, lambda *i: substitute(bias, dict(zip(variables, i, strict=True))))
    return Attention(query, key, value, mask, last.batch, scale=score.scale, fully_masked_value=math.nan)


def join_attention(program: Program) -> None:
    """Replace the last product of each attention that is spelled out by one `Attention` step."""
    finder = _Finder(program)
    steps, program.steps = program.steps, []
    with building(program) as builder:
        for step in steps:
            if isinstance(step, MatMul) and _has_plain_operands(step):
                variables = loops((*step.batch, *step.left.shape[-2:]))
                score = finder.scores_of(step, positions(variables))
                if score and _has_plain_operands(score.product) and score.product.region == step.region:
                    builder.inherit_from(step)
                    builder.origins = merged_origins(score.steps)
                    assign(step.out, result_of(_attention(step, score, variables)))
                    continue
            program.steps.append(step)
