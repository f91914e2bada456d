"""State outside a module's buffers is carried or refused by name, and a model that only seems to have some is taken."""

import collections
import copy
import functools
import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opcarve
from opcarve.capture.graph.signature import state_of
from opcarve.capture.pipeline import capture
from opcarve.capture.state.containers import Snapshot
from opcarve.capture.state.reachable import reachable_containers


class Net(nn.Module):
    """This module runs `step(self, x)`, and has the given attributes."""

    def __init__(self, step, **members):
        super().__init__()
        self.step = step
        for name, value in members.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


CARRIED, FROZEN, HARMLESS = {}, {}, {}


def case(table, name=None, /, **members):
    """Register a step as a model with these attributes. `name` is a pattern of what its refusal must name."""

    def add(step):
        table[step.__name__] = (lambda: nn.Sequential(Net(step, **copy.deepcopy(members))).eval()), name

    return add


zeros = torch.zeros(2)


@case(CARRIED, hidden=[zeros])
def in_a_list(self, x):
    self.hidden[0] = self.hidden[0] + x
    return self.hidden[0]


@case(CARRIED, deep={"a": types.SimpleNamespace(b=[Slotted((zeros, zeros))])})
def deep_and_swapped(self, x):
    box = self.deep["a"].b[0]
    first, second = box.value
    box.value = second + x, first
    return first


@case(CARRIED, line=collections.deque([zeros] * 4, 4))
def delay_line(self, x):
    oldest = self.line[0]
    self.line.append(x)
    return oldest


@case(CARRIED, total=zeros, steps=(torch.tensor(0),))
def written_in_place(self, x):
    self.total += x
    self.steps[0].add_(1)
    return self.total * self.steps[0]


@case(CARRIED, previous=nn.Buffer(zeros))
def assigned_buffer(self, x):
    previous, self.previous = self.previous, x * 2
    return previous


@case(CARRIED, hidden=zeros, last=zeros, calls=0)
def beside_what_is_never_read(self, x):
    self.calls += 1
    self.hidden = self.hidden + x
    self.last = self.hidden * 2
    return self.last


@case(FROZEN, "0.calls", calls=0, cache=None)
def late_counter(self, x):
    self.cache = torch.ones(2) if self.cache is None else self.cache
    self.calls += 1
    return x * (2 if self.calls > 5000 else 1) + self.cache


@case(FROZEN, r"0.box\['a'\]\[0\].value", box={"a": [Slotted(0)]}, table=[1] * 99 + [2])
def counter_as_index(self, x):
    self.box["a"][0].value += 1
    return x * self.table[self.box["a"][0].value]


@case(FROZEN, "0.calls", calls=0, total=nn.Buffer(zeros))
def counter_that_clears_a_buffer(self, x):
    self.calls += 1
    result = self.total.add_(x) * 1
    if self.calls % 100 == 0:
        self.total.zero_()
    return result


@case(FROZEN, "0.first", first=True)
def flag(self, x):
    first, self.first = self.first, False
    return x if first else -x


@case(FROZEN, "0.origin", origin=None)
def first_input(self, x):
    self.origin = x.clone() if self.origin is None else self.origin
    return x - self.origin


@case(FROZEN, "0.past", past=torch.zeros(0))
def growing_tensor(self, x):
    self.past = torch.cat([self.past, x])
    return self.past.amax()


@case(FROZEN, "0.queue", queue=[])
def long_queue(self, x):
    self.queue.append(x)
    return self.queue.pop(0) if len(self.queue) > 50 else x * 0


@case(FROZEN, "0.phase", phase=np.zeros(1))
def array(self, x):
    self.phase += 1
    return x * float(self.phase[0] // 100)


@case(FROZEN, "0.ticks", ticks=itertools.count())
def iterator(self, x):
    return x * (next(self.ticks) > 100)


@case(FROZEN, "random")
def drawn_in_python(self, x):
    return x * random.random()


@case(FROZEN, r"\.data at test_tracking.py:\d+", mean=nn.Buffer(zeros))
def assigned_data(self, x):
    self.mean.data = self.mean + x
    return self.mean * 1


CALLS = 0


@case(FROZEN, "CALLS")
def global_counter(self, x):
    global CALLS
    CALLS += 1
    return x * (CALLS > 100)


@case(FROZEN, "Slotted.made")
def class_attribute(self, x):
    Slotted.made = getattr(Slotted, "made", 0) + 1
    return x * (Slotted.made > 100)


def _closure(start):
    def step(self, x):
        nonlocal start
        start = start + (x if torch.is_tensor(start) else 1)
        return x * start

    return Net(step)


FROZEN["closure"] = (lambda: _closure(0)), "start"
CARRIED["closure"] = (lambda: _closure(zeros)), None


@case(HARMLESS, tables={}, length=None, table=None)
def caches(self, x):
    if self.length != x.shape[0]:
        self.length, self.table = x.shape[0], torch.arange(x.shape[0]).to(x)
    if x.dtype not in self.tables:
        self.tables[x.dtype] = x.new_ones(1)
    return x + self.table + self.tables[x.dtype]


@functools.lru_cache
def _ramp(length):
    return torch.arange(length)


@case(HARMLESS, table=torch.ones(1), scale=torch.ones(2))
def memoised_and_grown(self, x):
    if len(self.table) < len(x):
        self.table = torch.ones(len(x))
    self.scale = self.scale.to(x.device)
    return x + _ramp(2) + self.table * self.scale


@case(HARMLESS, last=None, output=zeros, log=[], calls=0, mean=None, warned=False)
def records_that_are_never_read(self, x):
    self.calls += 1
    self.last = self.output = x.tanh()
    self.log.append(self.last)
    self.mean = x if self.mean is None else torch.lerp(self.mean, x, 0.1)
    if len(self.log) > 10:
        self.log.pop(0)
    if self.calls % 100 == 0 or not self.warned:
        self.warned = True
        print(f"call {self.calls:5d}")
    return self.output


@case(HARMLESS)
def layer_drop(self, x):
    return x if np.random.default_rng().random() + random.random() < 0.1 and self.training else x * 2


def _weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.spectral_norm(nn.utils.weight_norm(nn.Linear(2, 2), "bias")).eval()


HARMLESS["weight_norm"] = _weight_norm, None
HARMLESS["lstm"] = (lambda: Net(lambda self, x: self.lstm(x[None])[0], lstm=nn.LSTM(2, 2))), None


def assert_same_calls(compiled, model, count=6):
    inputs = torch.randn(count, 2, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert_close([torch.as_tensor(compiled(x)) for x in inputs], [model(x).clone() for x in inputs])


def changes_since(snapshot):
    """Name the changed containers, but for the random generators and the iterator, which cannot be restored."""
    names = [container.name for container in snapshot.changed()]
    return [name for name in names if "random" not in name and "ticks" not in name]


@pytest.mark.parametrize("name", CARRIED)
def test_tensors_in_python_are_carried(name):
    model = CARRIED[name][0]()
    before = Snapshot(reachable_containers(model))
    compiled = opcarve.compile(model, (torch.ones(2),), handlers="aten")
    assert changes_since(before) == []
    assert_same_calls(compiled, model)
    compiled.reset()
    assert_same_calls(compiled, CARRIED[name][0]())


def test_a_build_carries_them_all_and_leaves_the_module_as_it_was(tmp_path):
    def make():
        parts = nn.ModuleList(make() for make, _ in CARRIED.values())
        return Net(lambda self, x: torch.stack([part(x) for part in self.parts]), parts=parts)

    opcarve.build(model := make(), (torch.ones(2),), out=tmp_path)
    assert_same_calls(opcarve.load(tmp_path), model)
    assert_same_calls(opcarve.load(tmp_path), make())


def test_only_what_is_read_becomes_state():
    assert len(state_of(capture(CARRIED["beside_what_is_never_read"][0](), (torch.ones(2),)).program)) == 1


@pytest.mark.parametrize("name", FROZEN)
def test_other_state_is_refused_by_name(name):
    make, named = FROZEN[name]
    before = Snapshot(reachable_containers(model := make()))
    with pytest.raises(opcarve.InputError, match=f"{named}, which"):
        opcarve.compile(model, (torch.ones(2),))
    assert changes_since(before) == []


def test_build_and_check_refuse_too_and_ops_only_warns(tmp_path):
    model, x = FROZEN["late_counter"][0](), (torch.ones(2),)
    for command in (functools.partial(opcarve.build, out=tmp_path / "out"), opcarve.check):
        with pytest.raises(opcarve.InputError, match="calls"):
            command(model, x)
    assert not (tmp_path / "out").exists()
    assert opcarve.ops(model, x)


def test_check_says_that_other_exporters_would_freeze_what_is_carried():
    result = opcarve.check(CARRIED["in_a_list"][0](), (torch.ones(2),), targets=["native", "core-aten"])
    assert result.targets["native"].ok
    assert ["freezes 0.hidden[0]" in gap.reason for gap in result.targets["core-aten"].gaps] == [True]


def test_a_size_that_is_kept_from_the_first_call_is_refused():
    def step(self, x):
        self.length = self.length or x.shape[0]
        return x / self.length

    capture(Net(step, length=None), (torch.ones(3),))
    with pytest.raises(opcarve.InputError, match="state in length"):
        capture(Net(step, length=None), (torch.ones(3),), dynamic=["x:0=2..9"])


@pytest.mark.parametrize("name", HARMLESS)
def test_what_no_later_result_depends_on_is_taken(name):
    model = HARMLESS[name][0]()
    before = Snapshot(reachable_containers(model))
    captured = capture(model, (torch.ones(2),))
    assert changes_since(before) == []
    assert state_of(captured.program) == []
    assert_same_calls(opcarve.compile(captured, handlers="aten"), model)


def test_written_buffers_that_overlap_are_refused_and_neighbours_are_not(tmp_path):
    def step(self, x):
        self.one.add_(x)
        return self.other * 1

    both = torch.zeros(2, 2)
    for command in (opcarve.compile, functools.partial(opcarve.build, out=tmp_path)):
        with pytest.raises(opcarve.InputError, match="one, which shares memory with other"):
            command(Net(step, one=nn.Buffer(both), other=nn.Buffer(both[0])), (torch.ones(2),))
    interleaved = Net(step, one=nn.Buffer(both[:, 0]), other=nn.Buffer(both[:, 1]))
    tied = Net(step, one=(shared := nn.Buffer(torch.zeros(2))), other=shared)
    listed = Net(lambda self, x: (self.all[0].add_(x), self.one * 1)[1], one=shared, all=[shared])
    model = Net(lambda self, x: sum(part(x) for part in self.parts), parts=nn.ModuleList([interleaved, tied, listed]))
    assert_same_calls(opcarve.compile(model, (torch.ones(2),)), model)


def _entries(shared, **steps):
    return {name: (Net(step, shared=shared), (torch.ones(2),)) for name, step in steps.items()}


def _store(self, x):
    self.shared.plain, self.shared.buffer = x * 2, x * 3
    return x + 1


def test_entries_share_what_one_keeps_and_another_reads(tmp_path):
    shared = Net(None, plain=torch.zeros(2), buffer=nn.Buffer(torch.zeros(2)))
    entries = _entries(shared, store=_store, read=lambda self, x: self.shared.plain * self.shared.buffer + x)
    opcarve.build(entries, out=tmp_path)
    network, x = opcarve.load(tmp_path), torch.tensor([1.0, 2.0])
    assert network.read(x).tolist() == [1, 2]
    network.store(x)
    assert network.read(x).tolist() == [7, 26]


def test_a_number_that_one_entry_counts_and_another_reads_is_refused(tmp_path):
    def count(self, x):
        self.shared["calls"] += 1
        return x + 1

    entries = _entries({"calls": 0}, count=count, read=lambda self, x: x * (self.shared["calls"] > 100))
    with pytest.raises(opcarve.InputError, match=r"in the entry read, .* shared\['calls'\]"):
        opcarve.build(entries, out=tmp_path)
