"""Recurrent layers take the rows of a step in order, in eager PyTorch and in C, whatever their architecture."""

import random

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from transformers.cache_utils import DynamicCache, LinearAttentionLayer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

import opcarve
from opcarve.errors import InputError
from opcarve.native.ir.index import example
from opcarve.native.passes.pipeline import watching
from opcarve.tasks.shared.engine.cache_layers import cache_like
from opcarve.tasks.shared.engine.recurrent_states import RecurrentStates

WIDTH, VOCABULARY, MAX_ROWS, SLOTS = 32, 50, 24, 3


class Toy(nn.Module):
    """Keeps two states of [WIDTH, 20] in a layer, which `update(toy, first, second, x)` takes one token further."""

    def __init__(self, layer, update, scale=0.5):
        super().__init__()
        self.layer, self.update, self.scale = layer, update, scale
        self.project, self.mix = nn.Linear(WIDTH, WIDTH), nn.Linear(20, 20)

    def forward(self, hidden, cache):
        states = [cache.get_recurrent_state(self.layer, number) for number in range(2)]
        states = [hidden.new_zeros(len(hidden), WIDTH, 20) if state is None else state for state in states]
        results = []
        for x in self.project(hidden).unbind(1):
            *states, result = self.update(self, *states, x[..., None] * torch.linspace(-1, 1, 20))
            results.append(result)
        for number, state in enumerate(states):
            cache.update_recurrent_state(state, self.layer, number)
            cache.layers[self.layer].has_previous_state[number] = True
        return torch.stack(results, 1)


def coupled(toy, first, second, x):
    """Each state needs other elements of itself, and the result reads the old states as well as the new."""
    new_second = second.flip(-1) * toy.scale + x
    new_first = (first.roll(1, 1) * new_second.sigmoid() + x).tanh()
    return new_first, new_second, (first * new_first + second).mean(-1)


def through_a_weight(toy, first, second, x):
    first = toy.mix(first + x).tanh()
    return first, second + x, (first * second).mean(-1)


def across_rows(toy, first, second, x):
    return first + x, second + x, (first * second).mean(-1).cumsum(0)


class Step(nn.Module):
    """A stack of recurrent layers, called as the entry `decode` calls a model."""

    def __init__(self, layers):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(layers)
        self.eval().requires_grad_(False)
        self.probed = self.new_cache()
        self.run(torch.arange(3)[None], self.probed)
        self.recurrent = RecurrentStates(self.probed)

    def new_cache(self):
        cache = DynamicCache()
        cache.layers = [LinearAttentionLayer(number_of_states=2) for _ in self.layers]
        return cache

    def run(self, tokens, cache):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden, cache)
        return hidden

    def forward(self, tokens, states, slots):
        cache = cache_like(self.probed, 1, None)
        with self.recurrent.lent_to(cache, states, slots):
            return self.run(tokens[:, None], cache)[:, 0]

    def allow_chunks(self):
        def step(rows):
            self(torch.arange(rows), torch.zeros(rows, self.recurrent.slot_floats), torch.arange(rows))

        return self.recurrent.allow_chunks(self, step, lambda: step(2), MAX_ROWS)

    def empty_table(self):
        return torch.zeros(SLOTS, self.recurrent.slot_floats)

    def expected(self, tokens):
        """Return the layers' own answer for a whole sequence at once."""
        return self.run(torch.tensor([tokens]), self.new_cache())[0]


@pytest.fixture(scope="module")
def step():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 5}
    mamba = transformers.Mamba2Config(**sizes, state_size=64, num_heads=4, head_dim=16, n_groups=2, chunk_size=8)
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
    delta = transformers.Qwen3NextConfig(**sizes, **heads, linear_value_head_dim=24)
    # The toys differ only in a Python number, so the second must not take the graph of the first.
    toys = Toy(3, coupled), Toy(4, coupled, scale=0.25)
    model = Step([Mamba2Mixer(mamba, 0), Mamba2Mixer(mamba, 1), Qwen3NextGatedDeltaNet(delta, 2), *toys])
    assert model.allow_chunks() is None
    return model


def build(step, folder, **options):
    examples = torch.arange(5), step.empty_table(), torch.tensor([0, 1, 0, 2, 0])
    dynamic = [f"tokens:0=1..{MAX_ROWS}", f"slots:0=1..{MAX_ROWS}", f"states:0=1..{SLOTS + 1}"]
    return opcarve.build(step, examples, out=folder, dynamic=dynamic, **options)


@pytest.fixture(scope="module")
def built(step, tmp_path_factory):
    """Return the build's folder and its scheduled program."""
    folder, programs = tmp_path_factory.mktemp("recurrent"), []
    with watching(lambda _, program: programs.append(program)):
        build(step, folder)
    return folder, programs[-1]


def sequences():
    generator = random.Random(0)
    return [[generator.randrange(VOCABULARY) for _ in range(length)] for length in (40, 1, 17)]


def in_random_steps(call, seed):
    """Feed all the sequences, interleaved at random and in steps of random sizes. Return each one's results."""
    generator, pending = random.Random(seed), [iter(sequence) for sequence in sequences()]
    slots = [slot for slot, sequence in enumerate(sequences()) for _ in sequence]
    generator.shuffle(slots)
    tokens, results = np.array([next(pending[slot]) for slot in slots]), []
    while (done := sum(map(len, results))) < len(slots):
        end = done + generator.choice([1, 2, 5, MAX_ROWS])
        results.append(np.array(call(tokens[done:end], np.array(slots[done:end]))))
    return [np.concatenate(results)[np.array(slots) == slot] for slot in range(SLOTS)]


def in_c(step, folder, seed, threads):
    network, table = opcarve.load(folder, threads=threads), step.empty_table().numpy()
    return [*in_random_steps(lambda tokens, slots: network(tokens, table, slots), seed), table]


def test_rows_that_share_a_slot_are_one_sequence_in_eager_and_in_c(step, built):
    table = step.empty_table()
    eager = in_random_steps(lambda tokens, slots: step(torch.tensor(tokens), table, torch.tensor(slots)).numpy(), 0)
    *compiled, compiled_table = in_c(step, built[0], seed=1, threads=2)
    for tokens, *results in zip(sequences(), eager, compiled, strict=True):
        for result in results:
            np.testing.assert_allclose(result, step.expected(tokens), atol=1e-4)
    np.testing.assert_allclose(compiled_table, table, atol=1e-4)


def test_no_bit_depends_on_the_other_rows_the_chunks_or_the_threads(step, built):
    first, *others = (in_c(step, built[0], seed, threads=1 + seed % 3) for seed in range(6))
    for other in others:
        assert all(a.tobytes() == b.tobytes() for a, b in zip(first, other, strict=True))


def test_gradients_flow_from_a_row_to_the_earlier_rows_of_its_slot(step):
    def gradient(run):
        embedded = []
        with step.embedding.register_forward_hook(lambda *call: embedded.append(call[-1].requires_grad_())):
            return torch.autograd.grad(run()[-1].sum(), embedded)[0].flatten(0, 1)

    in_one_step = gradient(lambda: step(torch.tensor([3, 9, 4, 5]), step.empty_table(), torch.tensor([1, 0, 1, 1])))
    assert in_one_step[1].count_nonzero() == 0
    torch.testing.assert_close(in_one_step[[0, 2, 3]], gradient(lambda: step.expected([3, 4, 5])), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("slot", [-1, SLOTS])
def test_a_slot_that_is_out_of_range_is_refused_and_no_other_is_written(step, built, slot):
    table = step.empty_table()
    with pytest.raises(InputError, match=f"index {slot} is out of range"):
        opcarve.load(built[0])(np.array([3]), table.numpy(), np.array([slot]))
    with pytest.raises(IndexError, match=f"slot {slot} is out of range"):
        step(torch.tensor([3]), table, torch.tensor([slot]))
    assert table.count_nonzero() == 0


def test_a_large_state_is_updated_where_it_lies_by_kernels_that_layers_share(built):
    folder, program = built
    mamba_state = 4 * 16 * 64
    temporaries = [kernel.out for kernel in program.kernels if kernel.out.role == "temporary"]
    assert max(example(buffer.count) for buffer in temporaries) < mamba_state
    names = filter(None, opcarve.load(folder).manifest["steps"])
    writes = [name for name, kernel in zip(names, program.kernels, strict=True) if kernel.out.role == "input"]
    assert len(writes) == 10
    assert writes[:2] == writes[2:4]


def test_a_counted_loop_keeps_answers_to_verify(built):
    result = opcarve.verify(built[0])
    assert result.ok
    assert result.samples > 0


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantised_build_is_calibrated_through_the_loops_and_is_invariant(step, tmp_path, precision):
    build(step, tmp_path, precision=precision)
    for first, second in zip(in_c(step, tmp_path, 0, threads=1), in_c(step, tmp_path, 1, threads=2), strict=True):
        assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize(
    ("update", "cause"),
    [(through_a_weight, "in Toy, its recurrence runs through aten::linear"), (across_rows, "gives other answers")],
)
def test_a_layer_that_cannot_take_chunks_says_why_and_still_takes_one_row_of_each_sequence(update, cause):
    torch.manual_seed(0)
    model = Step([Toy(0, update)])
    assert cause in model.allow_chunks()
    table, tokens = model.empty_table(), [3, 4, 5]
    results = [model(torch.tensor([token]), table, torch.tensor([2])) for token in tokens]
    torch.testing.assert_close(torch.cat(results), model.expected(tokens))


def test_a_build_that_takes_one_row_of_each_sequence_keeps_them_apart(tmp_path):
    torch.manual_seed(0)
    model = Step([Toy(0, through_a_weight)])
    build(model, tmp_path)
    network, table, prompts = opcarve.load(tmp_path), model.empty_table().numpy(), [[3, 4, 5], [9, 8, 7]]
    results = [np.array(network(tokens.copy(), table, np.array([2, 0]))) for tokens in np.array(prompts).T]
    np.testing.assert_allclose(np.stack(results, 1), torch.stack([*map(model.expected, prompts)]), atol=1e-5)
