"""The page at `/` in Chromium, against the answers of the Python API. Each curl command that it shows is run."""

import base64
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect

import opcarve
from browser import chromium, open_page
from serving.wire import metric, wait_until, wav
from tasks.classify.answers import picture
from tasks.recipes import edit_json

MARKUP = '<img src="/x" onerror="alert(1)"> <b>It\'s</b> $HOME &amp; é'
AWKWARD_NAME = 'it\'s a "file"; $HOME,1'
KEY = "a-key-of-the-tests"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def locked_server(builds, networks, tmp_path_factory):
    """A server with a key, a model that has no chat template, and a classifier that does not rank."""
    changes = {"chat": {"chat": None}, "ranker": {"ranking": {"refusal": "it is not to"}, "labels": [MARKUP]}}
    for name, settings in changes.items():
        changes[name] = shutil.copytree(builds[name], tmp_path_factory.mktemp("page") / name)
        edit_json(changes[name] / "task.json", settings=networks[name].settings | settings)
    with opcarve.serve(
        {"base": changes["chat"], "labels": changes["ranker"]}, port=0, threads=1, api_key=KEY
    ) as server:
        yield server


@contextmanager
def visiting(server, browser, **options):
    """Yield the page. It may fetch nothing from elsewhere, and log no error but a refusal by the server."""
    with open_page(f"{server.url}/", browser, **options) as visit:
        visit.page.set_default_timeout(15_000)
        yield visit.page
        assert all(address.removeprefix("blob:").startswith(f"{server.url}/") for address in visit.requests)
        assert [error for error in visit.errors if "status of 40" not in error] == []


@pytest.fixture
def page(server, browser):
    with visiting(server, browser) as page:
        yield page


def panel_of(page, model):
    page.locator("label.model", has=page.get_by_text(model, exact=True)).click()
    return page.get_by_role("region", name=model, exact=True)


def scores_in(panel):
    """Return the texts and the scores that a panel shows, once its request has been answered."""
    expect(panel.get_by_role("status")).to_contain_text("in all")
    scores = map(float, panel.locator(".scores .value").all_text_contents())
    return list(zip(panel.locator(".scores .text").all_text_contents(), scores, strict=True))


def rounded(results):
    return [(text, pytest.approx(score, abs=1e-4)) for text, score in results]


def run_command(panel, folder=None):
    command = panel.locator("pre").text_content()
    environment = os.environ | {"OPCARVE_API_KEY": KEY, "no_proxy": "*"}
    return subprocess.run(["sh", "-c", command], cwd=folder, env=environment, capture_output=True, check=True).stdout


def events_of_command(panel, folder=None):
    lines = run_command(panel, folder).splitlines()
    return [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]


def test_a_chat_by_keyboard_alone_has_the_python_apis_replies(page, networks):
    panel, messages = page.get_by_role("region", name="chat"), [{"role": "system", "content": "Be brief."}]
    expect(panel).to_be_visible()

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press("Tab", "ArrowDown")
    expect(page.get_by_role("region", name="search")).to_be_visible()
    press("ArrowUp", *["Tab"] * 5, "Enter", "Tab")
    page.keyboard.insert_text("Be brief.")
    press("Tab", "0", "Tab", "9", *["Shift+Tab"] * 6)
    for first_line, second_line in (("When?", "It's $late"), ("And", "then?")):
        page.keyboard.insert_text(first_line)
        press("Shift+Enter")
        page.keyboard.insert_text(second_line)
        press("Enter")
        messages.append({"role": "user", "content": f"{first_line}\n{second_line}"})
        reply = networks["chat"].reply(messages, temperature=0, max_new_tokens=9)
        messages.append({"role": "assistant", "content": reply.text})
        expect(panel.get_by_role("status")).to_contain_text(f"9 tokens after a prompt of {reply.prompt_tokens}")
    assert panel.locator(".turn .text").all_text_contents() == [message["content"] for message in messages[1:]]
    expect(panel.get_by_role("status")).to_contain_text("tokens a second")
    deltas = [choice["delta"] for event in events_of_command(panel) for choice in event["choices"]]
    assert "".join(delta.get("content", "") for delta in deltas) == reply.text
    press("Tab", "Tab", "Enter")
    expect(panel.get_by_role("log")).to_be_empty()


def test_a_models_text_and_a_users_stay_text(page, script):
    script(f"<think>\n{MARKUP}\n</think>\n\n{MARKUP}")
    panel = panel_of(page, "chat")
    panel.get_by_label("Message", exact=True).fill(MARKUP)
    panel.get_by_role("button", name="Send").click()
    expect(panel.get_by_role("status")).to_contain_text("tokens a second")
    assert panel.locator(".turn p:visible").all_text_contents() == [MARKUP] * 3
    expect(panel.locator(".log img, .log b")).to_have_count(0)


@pytest.mark.parametrize("way", ["button", "Escape"])
def test_a_reply_streams_and_stopping_it_cancels_it_in_the_server(page, server, networks, monkeypatch, way):
    engine, token = server.networks["chat"].engine, networks["chat"].tokenize("a")[-1]

    def write_slowly(logits, _reply):
        time.sleep(0.02)
        logits[np.arange(len(logits)) != token] = -np.inf

    def check_and_slow_down(job):
        job.hook = write_slowly
        type(engine).check(engine, job)

    monkeypatch.setattr(engine, "check", check_and_slow_down)
    left_before, panel = metric(server.url, "requests_total", status="499"), panel_of(page, "chat")
    panel.get_by_label("Message", exact=True).fill("Go on")
    panel.get_by_role("button", name="Send").click()
    expect(panel.locator(".assistant .text")).to_contain_text("aaa")
    if way == "button":
        panel.get_by_role("button", name="Stop").click()
    else:
        page.keyboard.press(way)
    expect(panel.get_by_role("status")).to_contain_text("until it was stopped")
    wait_until(lambda: metric(server.url, "requests_total", status="499") == left_before + 1)
    panel.get_by_label("Message", exact=True).fill("So?")
    expect(panel.locator("pre")).to_contain_text('{"role":"assistant","content":"aaa')


def test_a_refused_message_goes_back_into_its_field(page):
    panel, text = panel_of(page, "chat"), "zq " * 1500
    panel.get_by_label("Message", exact=True).fill(text)
    panel.get_by_role("button", name="Send").click()
    expect(panel.get_by_role("alert")).to_contain_text("context window")
    expect(panel.get_by_label("Message", exact=True)).to_have_value(text)
    expect(panel.get_by_role("log")).to_be_empty()


def test_texts_are_compared_and_ranked(page, networks):
    query, documents = "When?", ["At six.", MARKUP, "世 so"]
    first, *others = networks["search"].embed([query, *documents], normalize=True)
    similar = sorted(zip(documents, others @ first, strict=True), key=lambda result: -result[1])
    ranked = [(documents[result["index"]], result["score"]) for result in networks["ranker"].rank(query, documents)]
    for model, expected in (("search", similar), ("ranker", ranked)):
        panel = panel_of(page, model)
        panel.get_by_label("one to a line").fill("\n\n".join(documents))
        panel.locator("input").fill(query)
        panel.locator("input").press("Enter")
        assert scores_in(panel) == rounded(expected)
    results = json.loads(run_command(panel))["results"]
    assert [(documents[result["index"]], result["relevance_score"]) for result in results] == rounded(ranked)


def test_a_dropped_picture_is_classified_and_a_file_of_text_is_refused(page, networks, tmp_path):
    picture(50, 40).save(path := tmp_path / AWKWARD_NAME, "PNG")
    expected = rounded((result["label"], result["score"]) for result in networks["pictures"].classify(path))
    panel = panel_of(page, "pictures")
    dropped = page.evaluate_handle(
        """([name, content]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.from(atob(content), (byte) => byte.charCodeAt(0))], name));
            return transfer;
        }""",
        [path.name, base64.b64encode(path.read_bytes()).decode()],
    )
    panel.locator(".drop").dispatch_event("drop", {"dataTransfer": dropped})
    assert scores_in(panel) == expected
    expect(panel.locator("img")).to_have_js_property("naturalWidth", 50)
    labels = json.loads(run_command(panel, tmp_path))["data"][0]["labels"]
    assert [(result["label"], result["score"]) for result in labels] == expected

    panel.get_by_label("Choose a picture").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"so"})
    expect(panel.get_by_role("alert")).to_contain_text("PNG")
    expect(panel.get_by_role("listitem")).to_have_count(0)


def test_a_chosen_recording_is_transcribed(page, networks, tmp_path):
    (path := tmp_path / AWKWARD_NAME).write_bytes(wav(2.3))
    panel, expected = panel_of(page, "speech"), networks["speech"].transcribe(path, language="de")
    panel.get_by_label("Language").fill("de")
    panel.get_by_label("Choose a recording").set_input_files(path)
    expect(panel.get_by_role("status")).to_contain_text("in all")
    assert panel.locator(".result").text_content() == expected == events_of_command(panel, tmp_path)[-1]["text"]


def test_with_its_key_a_text_is_continued_and_classified(locked_server, browser, networks):
    with visiting(locked_server, browser) as page:
        for key in ("wrong", KEY):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            if key != KEY:
                expect(page.get_by_role("alert")).to_have_text("That is not the server's key.")
        panel = panel_of(page, "base")
        panel.get_by_label("Prompt").fill("High water")
        panel.get_by_role("button", name="Generate").click()
        expect(panel.get_by_role("status")).to_contain_text("tokens a second")
        expected = networks["chat"].generate("High water", max_new_tokens=128)
        assert panel.locator(".result").text_content() == expected

        panel = panel_of(page, "labels")
        panel.get_by_role("textbox", name="Text", exact=True).fill("a first")
        panel.get_by_label("Second text").fill("a second")
        panel.get_by_role("button", name="Classify").click()
        (expected,) = networks["ranker"].classify(("a first", "a second"))
        assert scores_in(panel) == rounded([(MARKUP, expected["score"])])
        assert json.loads(run_command(panel))["model"] == "labels" and KEY not in page.content()


def test_every_panel_fits_a_phone(server, browser, builds, script):
    script("w" * 150)
    with visiting(server, browser, viewport={"width": 320, "height": 640}, is_mobile=True, has_touch=True) as page:
        panel = panel_of(page, "chat")
        panel.get_by_label("Message", exact=True).fill("m" * 150)
        panel.get_by_role("button", name="Send").tap()
        expect(panel.get_by_role("status")).to_contain_text("tokens a second")
        assert panel.get_by_role("log").evaluate("log => log.scrollWidth <= log.clientWidth")
        for model in builds:
            button = panel_of(page, model).locator(".primary").bounding_box()
            assert page.evaluate("document.documentElement.scrollWidth") == 320 and button["height"] >= 44
