"""Takes over the attention of a model that spells it out as two matrix products, with a softmax between them.

The keys and values that the cache hands the model are followed through its calls to torch. What meets the keys in a
product is the query, and the product with the values is replaced. All that the model does between the two is then dead
code. So it is measured beforehand, as a scale, a window and the slopes of ALiBi.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from opcarve.tasks.shared.engine.attention import Attend, Call, Reach, UnbatchableError

_PRODUCT_NAMES = ("matmul", "__matmul__", "bmm", "baddbmm")
_OPERAND_NAMES = ("input", "batch1", "other", "mat2", "batch2")
"""The names that those functions give their tensors. In this order, the two factors come last."""
_HUGE_KEY = 2.0**60
"""Any bias is lost in rounding beside the score of this key."""
_HIDDEN_SCORE = -1e8
"""A mask lowers a score further than this, and a bias does not."""
_BIAS_TOLERANCE = 1e-5
"""This is a share of the largest bias."""


@dataclass(frozen=True, kw_only=True)
class _Role:
    """What a tensor is to one call of attention. The key and the value are those that the cache gave."""

    name: Literal["keys", "values", "scores"]
    key: Tensor
    value: Tensor
    query: Tensor | None = None


class _Follower(TorchFunctionMode):
    """This mode follows keys, values and scores. The result of a call has the role of its first argument with one."""

    def __init__(self) -> None:
        super().__init__()
        self._roles = WeakIdKeyDictionary()

    def follow(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return what to hand the model for a layer's keys and values."""
        # A role refers to the originals, so these views can be freed.
        keys, values = key.view_as(key), value.view_as(value)
        self._roles[keys] = _Role(name="keys", key=key, value=value)
        self._roles[values] = _Role(name="values", key=key, value=value)
        return keys, values

    def _role_of(self, argument: Any) -> _Role | None:
        role: _Role | None = self._roles.get(argument) if torch.is_tensor(argument) else None
        return role

    def _query_to_score(self, query: Tensor) -> Tensor:
        return query

    def _before_softmax(self, scores: Tensor, role: _Role) -> None:
        pass

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention of [rows, heads, 1, size], as [rows, heads, value size]."""
        return query.new_zeros(*query.shape[:2], value.shape[-1])

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        role = next(filter(None, map(self._role_of, (*args, *kwargs.values()))), None)
        if role and name in _PRODUCT_NAMES:
            *addend, left, right = (*args, *(kwargs.pop(operand) for operand in _OPERAND_NAMES if operand in kwargs))
            left_role, right_role = self._role_of(left), self._role_of(right)
            if left_role and left_role.query is not None and right_role and right_role.name == "values":
                key, value = left_role.key, left_role.value
                query = left_role.query.reshape(key.shape[0], -1, 1, key.shape[-1])
                return self._attend(query, key, value).view(*left.shape[:-1], value.shape[-1])
            if right_role and right_role.name == "keys":
                role, left = replace(right_role, name="scores", query=left), self._query_to_score(left)
            args = *addend, left, right
        elif role and role.name == "scores" and name == "softmax":
            self._before_softmax(args[0], role)
        result = function(*args, **kwargs)
        if role and torch.is_tensor(result):
            self._roles[result] = role
        return result


@dataclass(frozen=True, kw_only=True)
class ScoreRule:
    """How one call of attention makes a score of the product of a query and a key."""

    scale: float
    reach: Reach
    slopes: tuple[float, ...] | None = field(compare=False)
    """For each head, how far ALiBi lowers a score with each position that its key lies before the query."""


def _slopes_of(bias: Tensor) -> tuple[float, ...] | None:
    """Return the slopes of a bias of [heads, visible keys], or None if all its keys have the same."""
    slopes = (bias[:, -1] - bias[:, 0]) / max(bias.shape[1] - 1, 1)
    line = bias[:, :1] + slopes[:, None] * torch.arange(bias.shape[1])
    if not (bias - line).abs().max() <= _BIAS_TOLERANCE * bias.abs().max():
        raise UnbatchableError("its attention has a bias that is not linear in a key's distance")
    return tuple(slopes.tolist()) if slopes.any() else None


class ScoreMeter(_Follower):
    """This finds the rule of each call of attention, in a run of the model on two sequences with one new token each.

    Every query is made ones. The first sequence's keys are zeros, so that its scores are the bias and the mask. The
    second's are huge, so that its scores show the scale.
    """

    ROWS = 2

    def __init__(self) -> None:
        super().__init__()
        self.rules: list[ScoreRule] = []

    def stand_ins(self, key: Tensor, value: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Return what to hand the model for `length` keys and values like these."""
        keys = torch.tensor([0, _HUGE_KEY]).view(-1, 1, 1, 1).expand(-1, key.shape[1], length, key.shape[3])
        return self.follow(keys.contiguous(), value.repeat(1, 1, length, 1))

    def _query_to_score(self, query: Tensor) -> Tensor:
        return torch.ones_like(query)

    def _before_softmax(self, scores: Tensor, role: _Role) -> None:
        _, _, length, key_size = role.key.shape
        bias, scaled = scores.reshape(self.ROWS, -1, length).double()
        visible = int((bias[0] > _HIDDEN_SCORE).sum())
        rule = ScoreRule(
            scale=float(scaled[0, -1]) / (_HUGE_KEY * key_size),
            reach=Reach(visible if visible < length else 0),
            slopes=_slopes_of(bias[:, -visible:]),
        )
        self.rules.append(rule)


class SpelledAttention(_Follower):
    """This sends each attention that the model spells out to `attend`. Every row must be a sequence of one token."""

    def __init__(self, rules: Sequence[ScoreRule], attend: Attend) -> None:
        super().__init__()
        self._rules = iter(rules)
        self._send = attend

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rule = next(self._rules)
        slopes = torch.tensor(rule.slopes) if rule.slopes else None
        return self._send(Call(query, key, value, rule.reach, {"scaling": rule.scale}, slopes))
