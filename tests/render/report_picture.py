"""This script takes docs/report.png again. Run it on a quiet machine:

PYTHONPATH=tests python tests/render/report_picture.py
"""

import tempfile
from pathlib import Path

import opcarve
from browser import open_page

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.html")
        opcarve.report("hf:sentence-transformers/all-MiniLM-L6-v2", shapes=["input_ids=1x128"], threads=1, out=path)
        with open_page(path, viewport={"width": 1100, "height": 800}) as visit:
            visit.page.locator("#search").fill("sdpa")
            visit.page.locator("#search").blur()
            size_section = visit.page.locator("#size").bounding_box()
            clip = {"x": 0, "y": 0, "width": 1100, "height": size_section["y"] + size_section["height"] + 20}
            visit.page.screenshot(path=Path(__file__).parents[2] / "docs/report.png", full_page=True, clip=clip)
