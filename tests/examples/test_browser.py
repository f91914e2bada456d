"""The page in examples/browser, in real Chromium."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import opcarve
from browser import open_page, served
from opcarve.capture.sources import demo

EXAMPLE = Path(__file__).parents[2] / "examples/browser"


@pytest.fixture
def site(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("build"))
    opcarve.build("demo", out=tmp_path / "build", target="wasm32")
    with served(tmp_path) as address:
        yield address


def scores_that_match_eager(page):
    pixels = page.evaluate("[...document.querySelector('canvas').getContext('2d').getImageData(0, 0, 32, 32).data]")
    image = torch.tensor(pixels).view(1, 32, 32, 4)[..., :3].permute(0, 3, 1, 2) / 127.5 - 1
    scores = page.locator("meter").evaluate_all("meters => meters.map(meter => meter.value)")
    np.testing.assert_allclose(scores, demo.model()[0](image)[0].detach(), rtol=1e-4)
    return scores


def test_the_page_runs_the_demo_model(site, tmp_path):
    with open_page(site) as visit:
        page = visit.page
        page.get_by_text("Ran in").wait_for()
        first = scores_that_match_eager(page)
        page.get_by_label("Hue").fill("20")
        assert scores_that_match_eager(page) != first
        assert visit.errors == [] and all(address.startswith(site) for address in visit.requests)

        (tmp_path / "build/model.weights").unlink()
        page.reload()
        page.get_by_text("did not load").wait_for()
        assert "model.weights: status 404" in page.get_by_role("status").inner_text()
