"""These tests read `.pt2` files that hold several programs, and give their entries to every command."""

import json
import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import opcarve
from cases import notebook
from native.harness import assert_equal
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))


class Add(nn.Module):
    def __init__(self, *tallies):
        super().__init__()
        self.tallies = nn.ModuleDict(zip(("left", "right"), tallies, strict=False))

    def forward(self, x):
        return [tally.total.add_(tally.scale(x)) * 1 for tally in self.tallies.values()]


class Show(nn.Module):
    def __init__(self, tally):
        super().__init__()
        self.shown = tally

    def forward(self, y):
        return self.shown.scale(y).cos() + self.shown.total


def captured_entries(path):
    return list(capture_entries(ModelRequest(path)).captured.values())


def saved(path, **modules):
    with torch.no_grad():
        programs = {name: torch.export.export(module, (torch.ones(4),)) for name, module in modules.items()}
    package_pt2(str(path), exported_programs=programs)
    return path


@pytest.fixture(scope="module")
def modules():
    """Return two entries' modules. `show` holds the second of two tallies, whose totals start alike."""
    torch.manual_seed(0)
    left, right = Tally(), Tally()
    return {"add": Add(left, right), "show": Show(right)}


@pytest.fixture(scope="module")
def two_programs(tmp_path_factory, modules):
    return saved(tmp_path_factory.mktemp("saved") / "two.pt2", **modules)


def test_saved_programs_share_their_state_again(two_programs, modules, tmp_path, cli):
    done = cli("build", two_programs, "-o", tmp_path)
    assert done.returncode == 0 and "add, show" in done.stdout and "taken to share tallies.right.total;" in done.stderr
    network, x = opcarve.load(tmp_path), torch.arange(4.0)
    with torch.no_grad():
        for name in ("show", "add", "add", "show"):
            assert_equal(network.entries[name](x), modules[name](x))


def test_saved_buffers_of_other_modules_stay_apart(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("opcarve"), "propagate", True)
    entries = captured_entries(saved(tmp_path / "two.pt2", first=Add(Tally()), second=Add(Tally())))
    totals = [entry.program.state_dict["tallies.left.total"] for entry in entries]
    assert totals[0].data_ptr() != totals[1].data_ptr() and "kept apart" in caplog.text


def test_saved_readers_and_views_all_join_a_later_writer(tmp_path):
    entries = notebook.entries()
    with torch.no_grad():
        sources = {"peek": "peek", "peek_again": "peek", "mark": "mark"}
        programs = {name: torch.export.export(*entries[source]) for name, source in sources.items()}
    package_pt2(str(tmp_path / "three.pt2"), exported_programs=programs)
    first, second, writer = (entry.eager for entry in captured_entries(tmp_path / "three.pt2"))
    writer(torch.ones(2, 4))
    assert first().nonzero().tolist() == second().nonzero().tolist() == [[5], [7]]


def test_a_file_that_cannot_say_what_is_shared_is_refused(tmp_path):
    left, right = Tally(), Tally()
    right.load_state_dict(left.state_dict())
    with pytest.raises(opcarve.InputError, match=r"does not say which of .*left\.total.* are one buffer; give a"):
        captured_entries(saved(tmp_path / "two.pt2", add=Add(left, right), show=Show(right)))


def test_a_saved_module_with_two_names_is_known_to_be_shared(tmp_path):
    tally = Tally()
    add, show = captured_entries(saved(tmp_path / "two.pt2", add=Add(tally, tally), show=Show(tally)))
    assert add.program.state_dict["tallies.left.total"].is_set_to(show.program.state_dict["shown.total"])


def test_commands_that_take_one_graph_ask_which(two_programs, modules, cli, tmp_path):
    for command in (["run"], ["bench", "--against", "eager"], ["check", "-t", "native", "--fix", tmp_path / "a.pt2"]):
        done = cli(command[0], two_programs, *command[1:])
        assert done.returncode == 2 and "add, show" in done.stderr and "--entry" in done.stderr
    assert "leave out --entry" in cli("run", "demo", "--entry", "add").stderr
    np.savez(tmp_path / "in.npz", y=np.zeros(4), note=np.arange(3))
    result = opcarve.run(two_programs, entry="show", handlers="aten", input=tmp_path / "in.npz")
    assert_equal(result.value, modules["show"].shown.scale.bias.cos())


def test_ops_and_check_cover_every_entry(two_programs):
    def names(**options):
        return {use.op for use in opcarve.ops(two_programs, **options).operators}

    assert {"aten::add_.Tensor", "aten::cos"} <= names() == names(entry="add") | names(entry="show")
    assert "aten::cos" not in names(entry="add")

    class Airy(nn.Module):
        def forward(self, x):
            return x + torch.special.airy_ai(x)

    entries = {"fine": (nn.ReLU(), (torch.ones(4),)), "airy": (Airy(), (torch.ones(4),))}
    result = opcarve.check(entries, targets="native", quick=True)
    assert (result.ok, result.calls) == (False, 3)
    assert [gap.op for gap in result.targets["native"].gaps] == ["aten::special_airy_ai"]
    assert opcarve.check(entries, targets="native", quick=True, entry="fine").ok


def test_select_merges_the_entries(two_programs):
    selection = opcarve.select(two_programs, runtime="pytorch")
    (cosine,) = (operator for operator in selection.operators if operator.name == "aten::cos")
    assert len(selection.models) == 2 and list(cosine.models) == [f"{two_programs} (show)"]


def test_metrics_and_report_describe_the_one_library(two_programs, cli, tmp_path):
    counters = opcarve.metrics(two_programs).compilers["native"].counters
    done = cli("report", two_programs, "-t", "native", "--threads", 1, "-o", tmp_path / "page.html", "--json")
    report = json.loads(done.stdout)
    assert report["ok"] and list(report["inputs"]) == ["add.x", "show.y"]
    assert counters["generated_kernel_count"] == len(report["kernels"]) == len(report["timing"]["kernels"])
    assert "one call of each entry in turn: add, show" in (tmp_path / "page.html").read_text()
