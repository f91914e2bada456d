"""This module runs several calls of an eager model together, so that a mapped weight is read once for all of them.

The calls are the model's own, unedited code. Each has a thread, and the threads take turns: one runs until it needs a
product by a mapped weight. Once all are waiting, their rows are multiplied in one product.
"""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opcarve.common.torch_private.mapped import MappedTensor, multiply, multiplying_with
from opcarve.common.torch_private.programs import start_of

Result = TypeVar("Result")


class _Abandoned(BaseException):
    """This ends a call whose result is no longer wanted. The model's own code does not catch it."""


@dataclass(eq=False)
class _Call:
    """A _Call is a function on a thread, which runs only between `advance` and its next product."""

    function: Callable[[], Any]
    result: Future[Any] = field(default_factory=Future)
    request: tuple[Tensor, MappedTensor] | None = None
    product: Tensor | None = None
    _turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    _paused: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()
        self._paused.acquire()

    def advance(self, product: Tensor | None) -> None:
        """Give it the product that it asked for, and wait for its next request or its end. None abandons it."""
        self.request, self.product = None, product
        self._turn.release()
        self._paused.acquire()

    def _run(self) -> None:
        try:
            with torch.no_grad(), multiplying_with(self._wait_for_product):
                self.result.set_result(self.function())
        except BaseException as error:
            self.result.set_exception(error)
        self._paused.release()

    def _wait_for_product(self, rows: Tensor, weight: MappedTensor) -> Tensor:
        self.request = rows, weight
        self._paused.release()
        self._turn.acquire()
        if self.product is None:
            raise _Abandoned
        return self.product


def _serve(calls: Sequence[_Call]) -> None:
    """Multiply for the calls that wait on the weight that most of them want. The others stay until they are met."""
    by_weight: dict[object, list[_Call]] = defaultdict(list)
    for call in calls:
        if call.request:
            _, weight = call.request
            by_weight[start_of(weight), weight.shape, weight.stride()].append(call)
    group = max(by_weight.values(), key=len)
    requests = [call.request for call in group if call.request]
    product = multiply(torch.cat([rows for rows, _ in requests]), requests[0][1])
    for call, part in zip(group, product.split([len(rows) for rows, _ in requests]), strict=True):
        call.advance(part.clone())


def _sharing_parameters(model: nn.Module) -> nn.Module:
    """Return a copy of a model for one call, since a model may keep state in its attributes and buffers."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def call_together(model: nn.Module, functions: Sequence[Callable[[Any], Result]]) -> list[Result]:
    """Return the result of each function, given the model. Unless that has mapped weights, they simply run in turn."""
    if not any(isinstance(parameter, MappedTensor) for parameter in model.parameters()):
        return [function(model) for function in functions]
    calls = [_Call(partial(function, _sharing_parameters(model))) for function in functions]
    try:
        for call in calls:
            call.start()
        while any(call.request for call in calls):
            _serve(calls)
    finally:
        for call in calls:
            if call.request:
                call.advance(None)
    return [call.result.result() for call in calls]
