"""Dynamic sizes, state and control flow."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_equal, assert_matches_eager, built, kinds
from native.shared_build import SharedBuild


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.first = nn.Embedding(50, 32), nn.Parameter(torch.randn(1, 1, 32))
        self.layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)

    def forward(self, ids):
        x = torch.cat([self.first.expand(ids.shape[0], -1, -1), self.embed(ids)], 1)
        x = self.layer(x + torch.arange(x.shape[1])[:, None] / x.shape[1])
        return x[:, 1:].mean(1), x.flatten(1), (x @ x.mT).softmax(-1), x.shape[1]


def test_one_library_serves_the_whole_range():
    model = Encoder().eval()
    network = built(model, torch.randint(50, (1, 9)), dynamic=["ids:0=1..8", "ids:1=1..70"])
    for shape in [(1, 1), (8, 70), (3, 15), (1, 16), (2, 47), (5, 2)]:
        ids = torch.randint(50, shape)
        assert_equal(network(ids), model(ids))
    for shape, axis in [((9, 4), "ids:0 is 9"), ((2, 71), "ids:1 is 71"), ((0, 3), "ids:0 is 0")]:
        with pytest.raises(opcarve.InputError, match=f"{axis}, but the build takes 1 to"):
            network(torch.zeros(shape, dtype=torch.int64))
    assert network(ids)[3] == 3


def test_images_of_any_size():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.Conv2d(3, 20, 3, 2, 1), nn.GroupNorm(4, 20), nn.Conv2d(20, 20, 3, padding=1, groups=20),
                nn.MaxPool2d(2), nn.Conv2d(20, 16, 3, padding=1), nn.ConvTranspose2d(16, 4, 2, 2),
            )  # fmt: skip

        def forward(self, x):
            y = self.body(x)
            return F.interpolate(y, scale_factor=2.0, mode="bilinear"), F.adaptive_avg_pool2d(y, 1)

    model = Net().eval()
    network = built(model, torch.randn(2, 3, 24, 20), dynamic=["x:0=1..4", "x:2=12..64", "x:3=12..64"])
    for shape in [(1, 3, 12, 64), (4, 3, 37, 13)]:
        x = torch.randn(shape)
        assert_equal(network(x), model(x))


def test_a_programs_own_dims_with_derived_and_unbounded_sizes(tmp_path):
    n = Dim("n")
    model = Fn(lambda a, b, c: (a * b[1:], c.view(-1, 2).sum(1) + a))
    examples = torch.randn(4), torch.randn(5), torch.randn(8)
    torch.export.save(
        torch.export.export(model, examples, dynamic_shapes=(({0: n}, {0: n + 1}, {0: 2 * n}),)), tmp_path / "m.pt2"
    )
    opcarve.build(tmp_path / "m.pt2", out=tmp_path / "out")
    network = opcarve.load(tmp_path / "out")
    inputs = torch.randn(1000), torch.randn(1001), torch.randn(2000)
    assert_equal(network(*inputs), model(*inputs))
    with pytest.raises(opcarve.InputError, match="inputs_1:0 is 7, not 5 as inputs_0:0 makes it"):
        network(torch.randn(4), torch.randn(7), torch.randn(8))


def test_memory_that_cannot_be_had_is_a_status(tmp_path):
    model = Fn(lambda x: (x[:, None, None] * x[:, None] * x).softmax(-1).sum())
    opcarve.build(torch.export.export(model, (torch.randn(4),), dynamic_shapes=(({0: Dim("n")},),)), out=tmp_path)
    network = opcarve.load(tmp_path)
    with pytest.raises(opcarve.InputError, match="cannot allocate"):
        network(np.ones(3_000_000, np.float32))
    assert network(np.ones(3, np.float32)) == pytest.approx(9)


class Swapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.arange(3.0))
        self.register_buffer("b", torch.zeros(3))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        old = self.a.clone()
        self.a.copy_(self.b + x)
        self.b.copy_(old)
        self.calls += 1
        return self.a * self.calls, old


def test_state_belongs_to_a_context_and_resets(tmp_path):
    model, x = Swapping(), torch.ones(3)
    opcarve.build(model, (x,), out=tmp_path)
    assert model.calls == 0 and model.a.tolist() == [0, 1, 2]
    first, second = opcarve.load(tmp_path), opcarve.load(tmp_path)
    expected = [[output.clone() for output in model(x)] for _ in range(3)]
    assert_equal([first(x) for _ in range(3)], expected)
    assert_equal(second(x), expected[0])
    first.reset()
    assert_equal(first(x), expected[0])


def test_a_kv_cache_is_updated_in_place():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(1000, 64))

        def forward(self, position, row):
            self.rows.index_copy_(0, position, row)
            return self.rows.sum(0)

    network = built(Cache(), torch.tensor([3]), torch.randn(1, 64))
    assert kinds(network) == ["serial", "reduction", "reduction"]
    assert network.manifest["weight_bytes"] < 1000
    for position in (0, 999, 0):
        total = network(torch.tensor([position]), torch.ones(1, 64))
    assert (total == 2).all()


def test_a_written_input_is_written_for_the_caller_too():
    network = built(lambda x: x.mul_(2).sum(), torch.randn(3, 2))
    array, tensor = np.ones((2, 3), np.float32), torch.ones(3, 2)
    assert (network(array.T), network(tensor)) == (12, 12)
    assert (array == 2).all() and (tensor == 2).all()
    array.flags.writeable = False
    with pytest.raises(opcarve.InputError, match="read-only"):
        network(array.T)


def test_cond_and_while_loop_nest():
    class Flow(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = nn.Linear(20, 20)

        def forward(self, x, iterations):
            scale = x.softmax(-1)

            def body(i, a, b):
                moved = torch.cond(i % 2 == 0, lambda v: self.step(v).tanh(), lambda v: v * scale, (a,))
                return i + 1, moved + b, a.clone()

            return torch.while_loop(lambda i, a, b: i < iterations, body, (torch.tensor(0), x.clone(), x.cos()))

    model, x = Flow(), torch.randn(3, 20)
    network = assert_matches_eager(model, x, torch.tensor(3))
    with torch.no_grad():
        for iterations in map(torch.tensor, (0, 1, 6)):
            assert_equal(network(x, iterations), model(x, iterations))


def guarded_lookup(table, i):
    return torch.cond((i < 4).all(), lambda: table[i] * 1, lambda: table[:1] * 0)


def row_by_number(x, number):
    row = number.item()
    torch._check(row >= 0)
    torch._check(row < 5)
    return x[row] * row + x.sum().item()


def checked_double(x):
    torch._check_tensor_all(x.abs() < 100)
    return x * 2


@pytest.fixture(scope="module")
def run():
    x = torch.linspace(-1, 2, 15).view(5, 3)
    return SharedBuild(
        {
            guarded_lookup: (torch.ones(4), torch.tensor([2])),
            row_by_number: (x, torch.tensor(2)),
            checked_double: (x.clone(),),
        }
    )


def test_the_branch_not_taken_does_not_fail(run):
    assert run(guarded_lookup, torch.ones(4), torch.tensor([99])) == 0


def test_numbers_read_from_tensors(run):
    x = torch.randn(5, 3)
    assert_equal(run(row_by_number, x, torch.tensor(2)), row_by_number(x, torch.tensor(2)))
    assert_equal(run(row_by_number, torch.ones(5, 3), torch.tensor(4)), torch.full((3,), 19.0))
    with pytest.raises(opcarve.InputError):
        run(row_by_number, torch.ones(5, 3), torch.tensor(5))


def test_a_check_of_every_element_is_made_on_each_run(run):
    assert_equal(run(checked_double, torch.eye(5, 3)), 2 * torch.eye(5, 3))
    with pytest.raises(opcarve.InputError):
        run(checked_double, torch.eye(5, 3) * 100)
