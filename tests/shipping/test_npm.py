"""npm packages, packed and installed by npm, and used in Node and through bundlers in a real browser."""

import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import transformers
from playwright.sync_api import expect

import opcarve
from browser import open_page, served
from generation import checkpoints
from tasks import saved_models

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/search/make_page.py")
TEXTS = ["", "A", "Hello, 世界 🙂", "Ça va?\tOui.", "[SEP] so", "Far too long. " * 40, "so so", "no no"]
QUESTION = [{"role": "user", "content": "Ça va, 世界?"}]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def both_builds(source, task, folder):
    """The WebAssembly build's folder, and this machine's build to compare it with."""
    opcarve.build(source, task=task, out=folder / "host")
    opcarve.build(source, task=task, out=folder / "wasm", target="wasm32")
    return folder / "wasm", opcarve.load(folder / "host")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The search example's project, and this machine's build of its model."""
    out = tmp_path_factory.mktemp("npm")
    wasm, host = both_builds(saved_models.bert(out / "bert"), "embed", out)
    EXAMPLE["bundle"](wasm, out)
    run("npm", "install", "--silent", "--no-audit", "--no-fund", "vite@6", "typescript@5", cwd=out / "project")
    return out / "project", host


def install(build, name, folder):
    opcarve.package(build, format="npm", name=name, out=build.parent / "package")
    archive = run("npm", "pack", "--silent", build.parent / "package", cwd=folder)
    run("npm", "install", "--silent", "--no-audit", "--no-fund", f"./{archive}", cwd=folder)


def in_node(folder, name, expression):
    program = f"""import {{ load }} from "{name}"; const model = await load();
        const failure = (work) => {{ try {{ work(); }} catch (error) {{ return error.message; }} }};
        console.log(JSON.stringify({expression}));"""
    return json.loads(run("node", "--input-type=module", "-e", program, cwd=folder))


def test_the_search_page_gives_the_same_embeddings(project):
    folder, host = project
    with served(folder.parent / "site") as address, open_page(address) as visit:
        expect(visit.page.get_by_role("status")).to_contain_text("notes are ready", timeout=60_000)
        visit.page.get_by_role("searchbox").fill("Stretch after running, not before.")
        expect(visit.page.locator("li").first).to_have_text("Stretch after running, not before. 1.00")
        got = visit.page.evaluate("texts => model.embed(texts).map((row) => Array.from(row))", TEXTS)
        assert visit.errors == [] and all(each.startswith(address) for each in visit.requests)
    np.testing.assert_allclose(got, host.embed(TEXTS), atol=1e-5)


def test_vite_finds_the_models_files_by_itself(project):
    folder, host = project
    (folder / "index.html").write_text('<link rel="icon" href="data:,"><script type="module" src="main.js"></script>')
    (folder / "main.js").write_text('import { load } from "embedder"; globalThis.loading = load();')
    run("node_modules/.bin/vite", "build", "--logLevel", "error", cwd=folder)
    with served(folder / "dist") as address, open_page(address) as visit:
        got = visit.page.evaluate("async () => Array.from((await loading).embed('so so'))")
    np.testing.assert_allclose(got, host.embed("so so"), atol=1e-5)


def test_typescript_knows_the_task(project):
    lines = ['import { load } from "embedder";', "const model = await load();"]
    lines += ['const rows: Float32Array[] = model.embed(["a"], { normalize: true });', "model.embed(3);"]
    (project[0] / "use.mts").write_text("\n".join(lines))
    command = ["node_modules/.bin/tsc", "--noEmit", "--strict", "--module", "nodenext", "--target", "es2022", "use.mts"]
    said = subprocess.run(command, cwd=project[0], capture_output=True, text=True).stdout
    assert [line[:10] for line in said.splitlines() if not line.startswith(" ")] == ["use.mts(4,"]


def test_node_classifies_texts_and_pairs(project, tmp_path):
    saved = saved_models.bert(tmp_path / "saved", transformers.BertForSequenceClassification, num_labels=3)
    wasm, host = both_builds(saved, "classify", tmp_path)
    install(wasm, "@acme/labels", project[0])
    inputs = ["so so", ["a first", "Far too long. " * 40], ["x" * 90, "y z " * 70]]
    expression = f"[model.classify({json.dumps(inputs)}), failure(() => model.classify('a b '.repeat(900)))]"
    answers, refusal = in_node(project[0], "@acme/labels", expression)
    for got, expected in zip(answers, host.classify(inputs), strict=True):
        assert [each["label"] for each in got] == [each["label"] for each in expected]
        np.testing.assert_allclose([each["score"] for each in got], [each["score"] for each in expected], atol=1e-5)
    assert "tokens, and the build takes" in refusal


def test_node_generates_chats_samples_and_streams(project, tmp_path):
    checkpoints.save(tmp_path / "saved", "llama", checkpoints.SIZES, chat_template=checkpoints.CHAT_TEMPLATE)
    wasm, host = both_builds(tmp_path / "saved", "generate", tmp_path)
    install(wasm, "talker", project[0])
    calls = [("Once", {}), (QUESTION, {}), ("Once", {"do_sample": True, "seed": 7, "temperature": 0.8, "top_k": 5})]
    calls = [(prompt, options | {"max_new_tokens": 12}) for prompt, options in calls]
    expression = f"""[{json.dumps(calls)}.map((call) => [model.generate(...call), [...model.stream(...call)].join("")]),
        failure(() => model.generate("a", {{ top_p: 7 }})), failure(() => model.stream("a", {{ beams: 2 }}))]"""
    replies, out_of_range, unknown = in_node(project[0], "talker", expression)
    assert replies == [[host.generate(prompt, **options)] * 2 for prompt, options in calls]
    assert "top_p" in out_of_range and "no option beams" in unknown


def test_a_folder_of_the_users_is_never_overwritten(project, tmp_path):
    (tmp_path / "package.json").write_text('{"name": "theirs", "files": []}')
    with pytest.raises(opcarve.InputError, match="choose a new or empty folder"):
        opcarve.package(project[0].parent / "wasm", format="npm", out=tmp_path)
    assert [each.name for each in tmp_path.iterdir()] == ["package.json"]
