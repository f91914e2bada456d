"""Find attention that a model spells out as `softmax(q @ k * scale + bias) @ v`. Its scores are then never stored."""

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


@dataclass(frozen=True, kw_only=True)
class _Score:
    """`product[index] * scale + bias`"""

    product: MatMul
    index: Sequence[Index]
    scale: float = 1.0
    bias: Value | None = None
    steps: tuple[Computation, ...]


class _Finder:
    def __init__(self, program: Program) -> None:
        readers = Counter(buffer for step in program.steps for buffer in set(step.reads()))
        self._private = {
            step.out: step
            for step in program.computations
            if (step.out.role, step.out.dtype, step.out.pinned, readers[step.out])
            == ("temporary", torch.float32, False, 1)
        }
        """The steps whose result one other step reads. What more read must be stored all the same."""

    def _behind(self, value: Value) -> tuple[Value, tuple[Computation, ...]]:
        """The first operation or typed step's element behind a value, and the loops on the way."""
        passed: tuple[Computation, ...] = ()
        while isinstance(value, Load) and isinstance(step := self._private.get(value.buffer), Map):
            passed = step, *passed
            value = step.store.value_at(value.index)
        return value, passed

    def _score(self, value: Value) -> _Score | None:
        value, passed = self._behind(value)
        if isinstance(value, Load) and isinstance(product := self._private.get(value.buffer), MatMul):
            return _Score(product=product, index=value.index, steps=(product, *passed))
        if not isinstance(value, Apply) or value.name not in ("add", "mul", "div"):
            return None
        for own, other in [value.operands] if value.name == "div" else [value.operands, value.operands[::-1]]:
            if (inner := self._score(own)) is None:
                continue
            inner = replace(inner, steps=inner.steps + passed)
            if value.name == "add":
                return replace(inner, bias=other if inner.bias is None else inner.bias + other)
            # A large scale could make a key overflow where its score does not.
            if isinstance(other, Constant) and 0 < other.number < math.inf:
                scale = inner.scale * (other.number if value.name == "mul" else 1 / other.number)
                bias = None if inner.bias is None else apply(value.name, inner.bias, other)
                return replace(inner, scale=scale, bias=bias) if scale <= 1 else None
        return None

    def scores_of(self, last: MatMul, index: Sequence[Index]) -> _Score | None:
        """If the left operand of `last` is a softmax over keys of a product, its score at (*batch, row, key)."""
        *_, row, key = index
        weight, passed = self._behind(broadcast(last.left, index))
        if not isinstance(weight, Load) or not isinstance(softmax := self._private.get(weight.buffer), Softmax):
            return None
        keys, is_last_axis = last.left.shape[-1], softmax.dim in (-1, softmax.x.rank - 1)
        if softmax.logarithm or not is_last_axis or softmax.x.shape[-1:] != (keys,) or interval(keys)[1] < 2:
            return None
        if weight.index[-1] is not key or any(key in free(each) for each in weight.index[:-1]):
            return None
        if (score := self._score(softmax.x[weight.index])) is None or tuple(score.index[-2:]) != (row, key):
            return None
        if any(free(each) & (free(row) | free(key)) for each in score.index[:-2]):
            return None
        return replace(score, steps=(*score.steps, softmax, *passed, last))


def _has_plain_operands(product: MatMul) -> bool:
    """A product by a weight has a faster way of its own."""
    operands = product.left, product.right
    is_filled = all(interval(each.count)[0] > 0 for each in operands)
    return is_filled and product.right.known is None and all(each.dtype == torch.float32 for each in operands)


def _attention(last: MatMul, score: _Score, variables: Sequence[Index]) -> Attention:
    first, (rows, keys), depth = score.product, last.left.shape[-2:], score.product.left.shape[-1]

    def head(at: Sequence[Index]) -> tuple[Index, ...]:
        return substitute(tuple(score.index[:-2]), dict(zip(variables[:-2], at, strict=True)))

    query = compute((*last.batch, rows, depth), lambda *i: broadcast(first.left, (*head(i[:-2]), *i[-2:])))
    key = compute((*last.batch, keys, depth), lambda *i: broadcast(first.right, (*head(i[:-2]), i[-1], i[-2])))
    value = compute((*last.batch, *last.right.shape[-2:]), lambda *i: broadcast(last.right, i))
    mask, bias = None, score.bias
    if bias is not None:
        shape = [
            size if each in bias.free else 1 for each, size in zip(variables, (*last.batch, rows, keys), strict=True)
        ]
        mask = compute(shape, lambda *i: substitute(bias, dict(zip(variables, i, strict=True))))
    return Attention(query, key, value, mask, last.batch, scale=score.scale, fully_masked_value=math.nan)


def join_attention(program: Program) -> None:
    finder = _Finder(program)
    steps, program.steps = program.steps, []
    with building(program) as builder:
        for step in steps:
            if isinstance(step, MatMul) and _has_plain_operands(step):
                variables = loops((*step.batch, *step.left.shape[-2:]))
                score = finder.scores_of(step, positions(variables))
                if score and _has_plain_operands(score.product) and score.product.region == step.region:
                    builder.inherit_from(step)
                    builder.origins = tuple(dict.fromkeys(each for part in score.steps for each in part.origins))
                    assign(step.out, result_of(_attention(step, score, variables)))
                    continue
            program.steps.append(step)
