"""A page in real, headless Chromium, with what it logged and what it asked for."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

from programs import CHROMIUMS

_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@dataclass
class Visit:
    page: Page
    errors: list[str] = field(default_factory=list)
    """Console errors and uncaught exceptions."""
    requests: list[str] = field(default_factory=list)
    """Every address that the page asked for, but its own."""


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def chromium() -> Iterator[Browser]:
    """The Chromium on PATH. Starting it is the slow part, so a test file may share one among its pages."""
    executable = next(filter(None, map(shutil.which, CHROMIUMS)), None)
    assert executable, "the browser tests need Chromium on PATH; `make programs` gets it"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def open_page(address: str | Path, browser: Browser | None = None, **options) -> Iterator[Visit]:
    """Load a URL or a file. `options` are those of Playwright's `new_context`, such as `viewport`."""
    if browser is None:
        with chromium() as started, open_page(address, started, **options) as visit:
            yield visit
        return
    url = address.resolve().as_uri() if isinstance(address, Path) else address
    with browser.new_context(**options) as context:
        visit = Visit(page := context.new_page())
        page.on("console", lambda message: visit.errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: visit.errors.append(str(error)))
        page.on("request", lambda request: visit.requests.append(request.url) if request.url != url else None)
        page.goto(url)
        yield visit
