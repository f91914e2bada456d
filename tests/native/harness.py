"""Helpers that build a model or a function, and compare the library with eager PyTorch."""

import tempfile
from contextlib import contextmanager

import pytest
import torch
from torch.utils import _pytree as pytree

import opcarve
from cases.edge_cases import Fn
from opcarve.common.compare import compare
from opcarve.native.emit import sources
from opcarve.native.ir.program import Serial
from opcarve.native.passes.pipeline import watching


def assert_equal(actual, expected, **tolerance):
    got, want = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(got) == len(want)
    for number, pair in enumerate(zip(got, want, strict=True)):
        assert (problem := compare(*pair, **tolerance).problem) is None, f"output {number}: {problem}"


def in_sweeps(*values):
    """Return a test's parameters marked for the sweeps, where others of the same kind run in `make test`."""
    return pytest.param(*values, marks=pytest.mark.sweep)


def as_module(model):
    return model.eval() if isinstance(model, torch.nn.Module) else Fn(model)


def built(model, *args, threads=2, **options):
    """Build a model and return the loaded library. Its files are gone, and its mappings keep it alive."""
    with tempfile.TemporaryDirectory() as folder:
        opcarve.build(as_module(model), args, out=folder, **options)
        return opcarve.load(folder, threads=threads)


def assert_matches_eager(model, *args, **options):
    """Build a model and compare it with eager here too, so that tests do not rest on the verifier alone."""
    network = built(model, *args, **options)
    with torch.no_grad():
        assert_equal(
            network(*pytree.tree_map_only(torch.Tensor, torch.clone, args)),
            as_module(model)(*args),
            atol=options.get("atol"),
        )
    return network


def kinds(network):
    """Return the kind of kernel that each step runs."""
    return [name.rpartition("_")[0] for name in network.manifest["steps"] if name]


class SideBySide(torch.nn.Module):
    """SideBySide runs several models, each on its own inputs, so that they share one compilation."""

    def __init__(self, models):
        super().__init__()
        self.models = torch.nn.ModuleList(map(as_module, models))

    def forward(self, inputs):
        return [model(*args) for model, args in zip(self.models, inputs, strict=True)]


def assert_each_matches_eager(cases, **options):
    """Compare several cases with eager in one build. A case is a tuple of a model and its inputs."""
    return assert_matches_eager(SideBySide([case[0] for case in cases]), [list(case[1:]) for case in cases], **options)


@contextmanager
def copies_of_pools():
    """Yield a list of the temporaries, in the builds of this block, that are scattered into in place of an input."""
    copies = []

    def note(name, program):
        if name == "schedule":
            inputs = {x.shape for kernel in program.kernels for x in kernel.reads() if x.role == "input" and x.rank > 1}
            written = {kernel.out.storage for kernel in program.kernels if isinstance(kernel, Serial)}
            copies.extend(
                x for x in written if x.role == "temporary" and x.dtype.is_floating_point and x.shape in inputs
            )

    with watching(note):
        yield copies


def sabotage(monkeypatch, header, old, new):
    """Replace some text of a shipped C header in the builds that follow."""
    shipped_headers, path = sources.shipped_headers, f"opcarve/{header}"

    def changed(*arguments):
        texts = shipped_headers(*arguments)
        assert old in texts[path]
        return texts | {path: texts[path].replace(old, new)}

    monkeypatch.setattr(sources, "shipped_headers", changed)
