"""These tests open the pages in a real Chromium."""

import dataclasses
import itertools
import json
import re
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import opcarve
from browser import open_page
from opcarve.common.records.bench import BenchResult, RuntimeResult
from opcarve.common.records.check import WHOLE_MODEL, TargetResult
from opcarve.common.records.verdicts import Gap

NATIVE_GAPS = f"{Path(__file__).parents[1]}/cases/native_gaps.py:model"
DESKTOP = {"width": 1280, "height": 720}
PHONE = {"width": 320, "height": 640}
VOCABULARY, HIDDEN = 5000, 128
HOSTILE = "</script><b>", "<img src=x onerror=alert(1)>", "<!--"


@pytest.fixture(scope="module")
def tab():
    """Yield the one tab that all tests share, since opening another takes longer than most of them."""
    with open_page("about:blank", has_touch=True) as opened:
        yield opened


@pytest.fixture
def visit(tab, tmp_path):
    """Open a result's page. Whatever the test does there, the page logs no error and asks for no other file."""
    numbers = itertools.count()

    @contextmanager
    def opened(result, viewport=DESKTOP):
        path = tmp_path / f"page{next(numbers)}.html"  # At the same address, the page would restore its last search.
        opcarve.write_page(result, path)
        tab.errors.clear()
        tab.requests.clear()
        tab.page.set_viewport_size(viewport)
        tab.page.emulate_media(color_scheme="light")
        tab.page.mouse.move(0, 0)
        tab.page.goto(path.as_uri())
        yield tab.page
        assert (tab.errors, set(tab.requests)) == ([], {path.as_uri()})

    return opened


@pytest.fixture(scope="module")
def bert():
    """Return the report on a small BERT, half of whose weights are its word embeddings."""
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=4 * HIDDEN,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=32,
        use_cache=False,
    )
    tokens = torch.randint(VOCABULARY, (1, 32))
    return opcarve.report(BertModel(config).eval(), (tokens,), targets="native", threads=1)


@pytest.fixture(scope="module")
def native_gaps():
    return opcarve.report(NATIVE_GAPS, targets=["onnx-legacy:17", "native"])


def operators(page):
    """Return the names in the rows that are shown."""
    return page.locator("#matrix tbody th:visible button").all_inner_texts()


def cell(page, op, column):
    return (
        page.locator("#matrix tr")
        .filter(has=page.get_by_role("button", name=op, exact=True))
        .locator(".cell")
        .nth(column)
    )


def chip(page, column, text):
    return (
        page.locator("#filters")
        .get_by_role("group", name=column, exact=True)
        .get_by_role("button", name=re.compile(f"^{text} "))
    )


def match_count(page):
    return int(page.locator("#found").inner_text().split()[0].replace(",", ""))


def expect_versions(page, *packages):
    expect(page.locator("#versions")).to_be_in_viewport()
    for package in packages:
        expect(page.locator("#versions")).to_contain_text(f"{package} {version(package)}")


def test_a_report_opens_with_the_answer_and_is_searched(visit, bert):
    with visit(bert) as page:
        expect(page.locator("#answer")).to_be_in_viewport()
        expect(page.locator("#answer")).to_contain_text("The target takes this model")
        expect(page.locator("#answer")).to_contain_text(f"{bert.build.code_bytes / 1000:.1f} kB of code")
        assert len(operators(page)) == len(bert.operators)
        page.get_by_role("searchbox").fill("LAYER.2 intermediate")
        assert operators(page) == ["aten::linear", "aten::gelu"]
        cell(page, "aten::linear", 0).click()
        for text in ("matched eager", "modeling_bert.py:", "self.dense(hidden_states)", "encoder.layer.2.output.dense"):
            expect(page.locator(".detail")).to_contain_text(text)
        page.get_by_role("searchbox").fill("no such thing")
        expect(page.locator("#nothing")).to_be_visible()


def test_treemaps_add_up_to_the_files_and_areas_are_sizes(visit, bert):
    with visit(bert) as page:
        for name, size in (("weights", bert.build.weight_bytes), ("code", bert.build.code_bytes)):
            leaves = json.loads(page.locator(f"#{name} script").text_content())
            assert sum(leaf[-1] for leaf in leaves) == pytest.approx(size)
        tile = page.locator("#weights .tile", has_text="word_embeddings").bounding_box()
        whole = page.locator("#weights .tiles").bounding_box()
        share = tile["width"] * tile["height"] / (whole["width"] * whole["height"])
        assert share == pytest.approx(
            VOCABULARY * HIDDEN * 4 / bert.build.weight_bytes, abs=0.06
        )  # Headings take a little.


def test_a_treemap_opens_and_regroups_by_keyboard(visit, bert):
    with visit(bert) as page:
        page.locator("#weights .tile", has_text="encoder.layer").press("Enter")
        assert page.locator("#weights .tile[tabindex='0'] b").all_inner_texts() == list("012")
        page.keyboard.press("Tab")
        expect(page.locator(":focus b")).to_have_text("1")
        page.keyboard.press("Escape")
        expect(page.locator("#weights .readout")).to_contain_text("All weights")
        page.locator("#weights").get_by_role("button", name="By kernel").press("Enter")
        names = set(page.locator("#weights .tile[tabindex='0'] b").all_inner_texts())
        assert names and names <= {kernel.name for kernel in bert.kernels}


def test_a_kernel_above_the_peak_brings_a_warning(visit, bert):
    roofline = dataclasses.replace(bert.timing.roofline, peak_gflops=0.01)
    with visit(dataclasses.replace(bert, timing=dataclasses.replace(bert.timing, roofline=roofline))) as page:
        expect(page.locator("#time .warning")).to_contain_text("busy machine")


def test_kernels_are_listed_slowest_first_and_lie_on_the_chart(visit, bert):
    with visit(bert) as page:
        assert page.locator(".kernels code").all_text_contents() == [kernel.name for kernel in bert.timing.kernels]
        chart = page.locator(".roofline svg").bounding_box()
        dots = [dot.bounding_box() for dot in page.locator(".dot circle").all()]
        assert len(dots) == sum(bool(kernel.flops) for kernel in bert.timing.kernels)
        assert all(0 < dot["x"] - chart["x"] < chart["width"] for dot in dots)
        assert all(0 < dot["y"] + dot["height"] - chart["y"] < chart["height"] for dot in dots)
        page.locator(".kernels tbody tr").first.hover()
        expect(page.locator(".dot.marked")).to_have_attribute("data-kernel", bert.timing.kernels[0].name)


def test_a_model_that_does_not_build_shows_each_gap(visit, native_gaps):
    with visit(native_gaps) as page:
        expect(page.locator("#answer")).to_contain_text("No target takes this model. It does not build")
        expect(page.locator("#build tbody tr")).to_have_count(5)
        page.get_by_label("Only gaps").check()
        assert len(operators(page)) == 5
        page.get_by_role("searchbox").fill("caustic")
        assert operators(page) == ["aten::special_airy_ai"]
        cell(page, "aten::special_airy_ai", 0).click()
        (gap,) = (gap for gap in native_gaps.check.targets["onnx-legacy:17"].gaps if gap.op == "aten::special_airy_ai")
        for text in (gap.reason, "native_gaps.py:31", "return torch.special.airy_ai(x.tanh() * 0.5)"):
            expect(page.locator(".detail")).to_contain_text(text)


def test_the_matrix_needs_no_mouse(visit, native_gaps):
    with visit(native_gaps) as page:
        page.keyboard.type("/native_gaps.py:21")
        assert operators(page) == ["aten::linalg_eigvalsh", "aten::sub.Tensor"]
        for key in ("Tab", "Tab", "Tab", "ArrowDown", "End", "ArrowUp", "Enter"):
            page.keyboard.press(key)
        expect(page.locator(".detail h3")).to_have_text("aten::linalg_eigvalsh on native: refused")
        expect(page.locator(":focus")).to_have_attribute("aria-expanded", "true")
        page.keyboard.press("Escape")
        expect(page.locator(".detail")).to_have_count(0)


def test_fixes_and_targets_without_a_verdict_are_told_apart(visit, native_gaps):
    fixable = Gap("aten::abs", "load", "no int16 kernel", "converted", (), fix="onnx:22 takes it")
    targets = {
        "fixable": TargetResult(False, "converted", (fixable,)),
        "slow": TargetResult(None, None, (Gap(WHOLE_MODEL, "convert", "it took too long", "declared", ()),)),
        "absent": TargetResult(None, None, skipped="needs the extra"),
    }
    with visit(dataclasses.replace(native_gaps, check=dataclasses.replace(native_gaps.check, targets=targets))) as page:
        expect(page.locator("#answer")).to_contain_text("No target is known to take")
        labels = [cell(page, "aten::abs", column).inner_text() for column in range(3)]
        assert labels == ["no load", "unknown", "skipped"]
        for op, column, text in (("aten::abs", 0, "onnx:22 takes it"), (WHOLE_MODEL, 1, "it took too long")):
            cell(page, op, column).click()
            expect(page.locator(".detail")).to_contain_text(text)


def test_peers_are_shown_with_what_casts_doubt_on_them(visit, bert):
    figures = {"cold_start_ms": 9.0, "peak_rss_bytes": 10**8, "code_bytes": 10**5, "settings": "defaults"}
    runtimes = {
        "opcarve": RuntimeResult("1", latency_ms=5.0, **figures),
        "eager": RuntimeResult("2", latency_ms=20.0, contention=0.5, **figures),
        "onnxruntime": RuntimeResult("3", reason="it cannot convert the model"),
    }
    timing = bert.timing
    bench = BenchResult(True, bert.model, {}, 1, 6, "float32", "", "", timing.work, timing.roofline, runtimes)
    with visit(dataclasses.replace(bert, bench=bench)) as page:
        ours, eager = (bar.bounding_box()["width"] for bar in page.locator("#peers .bar i").all()[:2])
        assert eager == pytest.approx(4 * ours, rel=0.02)
        for text in ("20 ms", "Unreliable", "was not measured: it cannot convert the model", "inputs that were timed"):
            expect(page.locator("#peers")).to_contain_text(text)


@pytest.mark.parametrize("name", ["bert", "native_gaps"])
def test_a_report_fits_a_phone_in_light_and_dark(visit, request, name):
    background_red = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"
    with visit(request.getfixturevalue(name), viewport=PHONE) as page:
        page.locator(".cell").first.tap()
        expect(page.locator(".detail")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        assert page.evaluate(background_red) > 200
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(background_red) < 50


def test_names_from_a_model_stay_text(visit):
    model = nn.Sequential()
    for name in HOSTILE:
        model.add_module(name, nn.Linear(8, 8))
    result = opcarve.report(model.eval(), (torch.randn(2, 8),), targets="native", threads=1)
    with visit(dataclasses.replace(result, model="</title><b>\udcff")) as page:
        expect(page.locator("h1")).to_have_text("</title><b>\\udcff")
        assert set(HOSTILE) <= set(page.locator("#weights .tile b").all_inner_texts())
        page.get_by_role("searchbox").fill(HOSTILE[0])
        cell(page, "aten::linear", 0).click()
        expect(page.locator(".detail")).to_contain_text(", ".join(HOSTILE))
        expect(page.locator("img")).to_have_count(0)


@pytest.fixture(scope="module")
def census():
    return opcarve.census(key="CPU")


def test_the_census_page_finds_what_each_key_lacks_as_the_dispatcher_does(visit, census):
    with visit(census) as page:
        expect(page.locator("#answer")).to_contain_text(f"{census.schemas:,} schemas")
        expect_versions(page, "torch")
        page.locator("#only-gaps").check()
        expect(page.locator("#found")).to_contain_text(f"{len(census.coverage.missing):,} of")
        page.locator("#show-all").click()
        expect(page.locator("#matrix tbody tr:not([hidden])")).to_have_count(len(census.coverage.missing))
        page.locator("#search").fill("aten::cudnn_grid_sampler")
        page.locator("#matrix .cell:visible").first.click()
        expect(page.locator(".detail")).to_contain_text("aten::cudnn_grid_sampler(Tensor self, Tensor grid)")
        page.locator("#search").clear()
        page.locator("#gap-target").select_option(label="on Meta")
        assert match_count(page) == len(opcarve.census(key="Meta").coverage.missing) > 0


def test_the_support_table_opens_to_a_schema(visit):
    with visit(opcarve.ops(targets="core-aten", names=["aten::silu", "aten::relu"])) as page:
        page.get_by_role("searchbox").fill("silu")
        cell(page, "aten::silu", 0).click()
        for text in ("decomposed", "aten::sigmoid", "aten::silu(Tensor self) -> Tensor"):
            expect(page.locator(".detail")).to_contain_text(text)


@pytest.fixture(scope="module")
def support():
    return opcarve.ops(targets=["onnx-legacy:17", "native"], names=["linalg_[ein]*", "grid_sampler*", "*::add", "erf*"])


def test_search_takes_pythons_spellings_and_only_words_that_are_shown(visit, support):
    with visit(support) as page:
        search = page.get_by_role("searchbox")
        for typed, op in [
            ("torch.linalg.inv", "aten::linalg_inv"),
            ("torch.linalg", "aten::linalg_norm"),
            ("aten.grid_sampler", "aten::grid_sampler_2d"),
            ("torch.ops.aten.erf.default", "aten::erf"),
        ]:
            search.fill(typed)
            assert op in operators(page)
        search.fill("supported")
        taken = {
            row.op
            for row in support.operators
            if any(verdict.status == "supported" for verdict in row.support.values())
        }
        assert set(operators(page)) == taken
        expect(page.locator("#legend")).to_contain_text("unsupported: the target lists neither")


def test_gaps_are_filtered_by_target_and_back_finds_the_search(visit, native_gaps):
    with visit(native_gaps) as page:
        page.get_by_role("combobox").select_option(label="on native")
        gaps = {gap.op for gap in native_gaps.check.targets["native"].gaps}
        assert set(operators(page)) == gaps
        first = min(gaps)
        page.get_by_role("searchbox").fill(first)
        page.goto("about:blank")
        page.go_back()
        expect(page.get_by_role("searchbox")).to_have_value(first)
        assert operators(page) == [first]


def test_focus_never_lies_under_the_sticky_heading(visit, support):
    with visit(support) as page:
        page.locator("#matrix tbody th:visible button").last.focus()
        for _ in range(40):
            page.keyboard.press("ArrowUp")
            focused = page.evaluate("document.activeElement.getBoundingClientRect()")
            heading = page.evaluate("document.querySelector('#matrix thead th').getBoundingClientRect()")
            assert focused["top"] >= heading["bottom"]


def test_a_kernels_operators_and_lines_are_in_view(visit, bert):
    with visit(bert) as page:
        row = page.locator(".kernels tbody tr").first
        expect(row.locator("small").first).to_contain_text("linear")
        expect(row.locator(".lines")).to_contain_text(".py:")
        assert row.locator("small").evaluate_all("all => all.every(line => line.scrollWidth <= line.clientWidth)")


def test_one_click_keeps_one_status_of_one_target(visit, support):
    def having(target, status):
        return {row.op for row in support.operators if row.support[target].status == status}

    with visit(support) as page:
        chip(page, "native", "unsupported").click()
        assert set(operators(page)) == having("native", "unsupported") != having("onnx-legacy:17", "unsupported")
        expect(chip(page, "native", "unsupported")).to_contain_text(str(match_count(page)))
        page.locator("#clear").click()
        chip(page, "native", "decomposed").click()
        chip(page, "onnx-legacy:17", "unsupported").click()
        page.reload()
        assert "aten::linalg_inv" in operators(page)
        assert set(operators(page)) <= having("native", "decomposed") & having("onnx-legacy:17", "unsupported")


def test_one_click_lists_the_operators_with_no_cpu_kernel(visit, census):
    with visit(dataclasses.replace(census, coverage=None)) as page:
        chip(page, "CPU", "no CPU kernel").click()
        assert match_count(page) == sum("CPU" not in operator.keys for operator in census.snapshot.operators.values())
        assert "aten::linear" in page.locator("#matrix tbody").text_content()
        chip(page, "CPU", "no CPU kernel").click()
        chip(page, "CPU", "missing").click()
        assert match_count(page) == len(census.coverage.missing)


def test_a_search_finds_reasons(visit, support, native_gaps):
    with visit(support) as page:
        page.get_by_role("searchbox").fill("ord='nuc'")
        assert "aten::linalg_norm.ord_str" in operators(page) and "aten::linalg_norm" not in operators(page)
        expect(cell(page, "aten::linalg_norm.ord_str", 0)).to_have_text("partial")
    with visit(native_gaps) as page:
        page.get_by_role("searchbox").fill("needs aten::_linalg_eigh")
        assert operators(page) == ["aten::linalg_eigvalsh"]


@pytest.mark.parametrize("viewport", [PHONE, DESKTOP])
def test_an_opened_cell_is_in_view(visit, support, viewport):
    with visit(support, viewport=viewport) as page:
        button = page.locator(".cell:visible").nth(40)
        button.evaluate("button => { button.scrollIntoView({block: 'end'}); button.click(); }")
        expect(page.locator(".detail")).to_be_in_viewport(ratio=1)
        expect(button).to_be_in_viewport(ratio=1)


def test_pages_name_the_versions_that_they_describe(visit, support, native_gaps):
    with visit(support) as page:
        expect_versions(page, "torch", "onnx")
    with visit(native_gaps) as page:
        expect_versions(page, "opcarve", "onnx")


def test_figures_that_differ_say_why(visit, bert):
    timing = dataclasses.replace(bert.timing, milliseconds=bert.timing.kernels[0].milliseconds)
    with visit(dataclasses.replace(bert, timing=timing)) as page:
        expect(page.locator("#time .hint").first).to_contain_text("stop after every step to read the clock")
        sets = bert.build.verification.samples
        expect(page.locator(".stat", has_text="Largest error")).to_contain_text(f"over {sets} sets of test inputs")


CUT_NAMES_SCRIPT = """() => [...document.querySelectorAll("th, td, h1, code, button:not(.tile), .answer")]
    .filter((element) => element.offsetWidth > 0 && element.textContent.trim())
    .filter((element) => element.scrollWidth > element.offsetWidth + 1 || element.getBoundingClientRect().right > 320)
    .map((element) => element.textContent)"""


@pytest.mark.parametrize("name", ["bert", "support", "census"])
def test_no_name_is_cut_at_320_pixels(visit, request, name):
    with visit(request.getfixturevalue(name), viewport=PHONE) as page:
        page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
        assert page.evaluate(CUT_NAMES_SCRIPT) == []
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        assert page.locator("#matrix tbody th:visible").first.bounding_box()["width"] > 180


def test_a_page_holds_no_folder_of_the_machine_that_wrote_it(visit, native_gaps):
    folder = str(Path(NATIVE_GAPS).parent)
    failed = dataclasses.replace(native_gaps.not_built, reason=f"it fails (at {folder}/native_gaps.py:3)")
    for result in (dataclasses.replace(native_gaps, not_built=failed), opcarve.ops(NATIVE_GAPS)):
        with visit(result) as page:
            assert page.title() == "native_gaps.py:model · opcarve"
            assert folder not in page.content()
