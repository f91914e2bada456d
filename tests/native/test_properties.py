"""Random graphs and random index arithmetic, and the generated C under the sanitizers."""

import itertools
import operator
import os
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opcarve
from native import test_kernels
from native.harness import Each, assert_each_matches_eager, assert_equal
from native.random_graphs import random_graph
from opcarve.native.ir import index
from opcarve.native.ir.terms import rewrite, substitute
from opcarve.native.toolchain.compilers import KERNEL_FLAGS

BATCHES = int(os.environ.get("GRAPH_BATCHES", "3"))
"""`make graphs` runs many more."""


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs_match_eager(batch):
    cases = [random_graph(seed) for seed in range(batch * 20, (batch + 1) * 20)]
    assert_each_matches_eager(cases, cpu=test_kernels.CPUS[batch % len(test_kernels.CPUS)], atol=2e-5)


SIZE = index.Size(0, 1, 5, 3)
VARIABLES = index.loops((4, 6, SIZE, SIZE + 1))
ATOMS = st.sampled_from([*VARIABLES, SIZE]) | st.integers(-9, 30)
DIVISORS = st.sampled_from([2, 3, 4, 6, 8, 12, 24, SIZE, SIZE + 1, 2 * SIZE, 4 * SIZE, SIZE * SIZE])
FORMULAS = st.recursive(
    ATOMS,
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.add, operator.sub, index.maximum]), inner, inner)
        | st.tuples(st.sampled_from([operator.mul, operator.mul, operator.floordiv, operator.mod]), inner, DIVISORS)
    ),
    max_leaves=6,
)


def _compute(formula, leaf):
    return (
        formula[0](_compute(formula[1], leaf), _compute(formula[2], leaf))
        if isinstance(formula, tuple)
        else leaf(formula)
    )


@settings(max_examples=300)
@given(FORMULAS, st.integers(1, 5), st.randoms())
def test_simplifying_an_index_never_changes_its_value(formula, size, rng):
    simplified = index.recombined(_compute(formula, lambda leaf: leaf))
    points = list(itertools.product(range(4), range(6), range(size), range(size + 1)))
    for point in [points[0], points[-1], *rng.sample(points, 4)]:
        values = {SIZE: size, **dict(zip(VARIABLES, point, strict=True))}

        def at_point(term, values=values):
            # Variables go first: their extents mention the size.
            return rewrite(substitute(term, {v: values[v] for v in VARIABLES}), lambda t: size if t is SIZE else t)

        exact = _compute(formula, at_point)
        assert at_point(simplified) == exact
        assert index.interval(simplified)[0] <= exact <= index.interval(simplified)[1]


def run_sanitized(cases, folder, sanitizers, cpu):
    """Compile a build's sources with sanitizers, and run them through the runner, whose buffers are exactly sized."""
    model, inputs = Each([case[0] for case in cases]), [list(case[1:]) for case in cases]
    built = opcarve.build(model, (inputs,), out=folder, cpu=cpu)
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", *KERNEL_FLAGS, "-O1", f"-march={built.cpu}"]
    subprocess.run(
        ["cc", *flags, "model.c", "model_kernels.c", "model_run.c", "-lm", "-pthread"], cwd=folder, check=True
    )
    tensors = [tensor for case in inputs for tensor in case]
    files = [f"{n}.npy" for n in range(len(tensors) + len(opcarve.load(folder).outputs))]
    for file, tensor in zip(files, tensors, strict=False):
        np.save(folder / file, tensor.numpy())
    # The sanitizers' shadow memory collides with the widest address randomisation.
    done = subprocess.run(
        ["setarch", "-R", "./a.out", "--threads", "3", *files], cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    with torch.no_grad():
        assert_equal([np.load(folder / file) for file in files[len(tensors) :]], model(inputs), atol=2e-5)


def test_generated_code_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    torch.manual_seed(0)
    families = test_kernels.products, test_kernels.convolutions, test_kernels.attentions, test_kernels.rows
    cases = [case for family in families for case in family()[::4]] + [random_graph(seed) for seed in range(1000, 1008)]
    cases.append((lambda x: (x.topk(3), (x * 1e30).long(), x.int() << 40), torch.randn(5, 19)))
    run_sanitized(cases, tmp_path, "address,undefined", "native")


def test_the_thread_pool_is_clean_under_thread_sanitizer(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4)))
    run_sanitized([(layers, torch.randn(2, 150, 64))], tmp_path, "thread", "native")
