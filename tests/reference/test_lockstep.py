import torch

from opcarve.reference import lockstep
from opcarve.reference.lockstep import SteppedInterpreter, run_in_lockstep


def visits_of(count):
    """Run a chain of layers on some inputs, and return the run of each visit to each node, in order."""
    module = torch.fx.symbolic_trace(lambda x: sum(x.sin() * step for step in range(20)))
    visits, results = [], {}

    def steps(interpreter, number):
        walk = interpreter.steps([torch.full((100,), float(number))])
        try:
            while True:
                visits.append((next(walk).name, number))
                yield visits[-1]
        except StopIteration as end:
            results[number] = end.value

    interpreters = [SteppedInterpreter(module) for _ in range(count)]
    run_in_lockstep([(interpreter, steps(interpreter, number)) for number, interpreter in enumerate(interpreters)])
    for number in range(count):
        assert torch.equal(results[number], module(torch.full((100,), float(number))))
    return visits


def test_all_runs_pass_a_node_before_any_passes_the_next():
    assert [number for _, number in visits_of(3)[:9]] == [0, 1, 2] * 3


def test_runs_that_take_too_much_memory_wait_and_keep_their_order(monkeypatch):
    monkeypatch.setattr(lockstep, "MAX_LIVE_BYTES", 1000)
    visits = visits_of(5)
    assert visits.index(("output", 0)) < visits.index(("sin_15", 4))
    for name in {name for name, _ in visits}:
        assert [number for visited, number in visits if visited == name] == list(range(5))
