"""npm packages, packed and installed by npm, and used in Node and through bundlers in a real browser."""

import json
import random
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import transformers
from playwright.sync_api import expect
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import opcarve
from browser import open_page, served
from opcarve.shipping.contents import Contents
from opcarve.shipping.npm_task import task_package, tokenizer_settings
from tasks import saved_models
from tasks.classify.answers import assert_same
from tasks.generate import checkpoints

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/search/make_page.py")
TEXTS = ["", "A", "Hello, 世界 🙂", "Ça va?\tOui.", "[SEP] so", "Far too long. " * 40, "so so", "no no"]
QUESTION = [{"role": "user", "content": "Ça va, 世界?"}]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The search example's project, and sentence-transformers' `encode` for its model."""
    out = tmp_path_factory.mktemp("npm")
    saved = saved_models.bert(out / "bert")
    opcarve.build(saved, task="embed", target="wasm32", out=out / "wasm")
    EXAMPLE["bundle"](out / "wasm", out)
    run("npm", "install", "--silent", "--no-audit", "--no-fund", "vite@6", "typescript@5", cwd=out / "project")
    return out / "project", SentenceTransformer(str(saved)).encode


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
    folder, encode = project
    with served(folder.parent / "site") as address, open_page(address) as visit:
        expect(visit.page.get_by_role("status")).to_contain_text("notes are ready", timeout=60_000)
        visit.page.get_by_role("searchbox").fill("Stretch after running, not before.")
        expect(visit.page.locator("li").first).to_have_text("Stretch after running, not before. 1.00")
        actual = visit.page.evaluate("texts => model.embed(texts).map((row) => Array.from(row))", TEXTS)
        assert visit.errors == [] and all(request.startswith(address) for request in visit.requests)
    np.testing.assert_allclose(actual, encode(TEXTS), atol=1e-5)


def test_vite_finds_the_models_files_by_itself(project):
    folder, encode = project
    (folder / "index.html").write_text('<link rel="icon" href="data:,"><script type="module" src="main.js"></script>')
    (folder / "main.js").write_text('import { load } from "embedder"; globalThis.loading = load();')
    run("node_modules/.bin/vite", "build", "--logLevel", "error", cwd=folder)
    with served(folder / "dist") as address, open_page(address) as visit:
        actual = visit.page.evaluate("async () => Array.from((await loading).embed('so so'))")
    np.testing.assert_allclose(actual, encode("so so"), atol=1e-5)


def test_typescript_knows_the_task(project):
    lines = ['import { load } from "embedder";', "const model = await load();"]
    lines += ['const rows: Float32Array[] = model.embed(["a"], { normalize: true });', "model.embed(3);"]
    (project[0] / "use.mts").write_text("\n".join(lines))
    command = ["node_modules/.bin/tsc", "--noEmit", "--strict", "--module", "nodenext", "--target", "es2022", "use.mts"]
    output = subprocess.run(command, cwd=project[0], capture_output=True, text=True).stdout
    assert [line[:10] for line in output.splitlines() if not line.startswith(" ")] == ["use.mts(4,"]


def test_node_classifies_texts_and_pairs(project, tmp_path):
    saved = saved_models.bert(tmp_path / "saved", transformers.BertForSequenceClassification, num_labels=3)
    opcarve.build(saved, task="classify", target="wasm32", out=tmp_path / "wasm")
    install(tmp_path / "wasm", "@acme/labels", project[0])
    inputs = ["so so", ["a first", "Far too long. " * 40], ["x" * 90, "y z " * 70], ["a", ""]]
    expression = f"[model.classify({json.dumps(inputs)}), failure(() => model.classify('a b '.repeat(900)))]"
    answers, refusal = in_node(project[0], "@acme/labels", expression)
    pipeline = transformers.pipeline("text-classification", str(saved), top_k=None, truncation=True)
    for answer, text in zip(answers, inputs, strict=True):
        (expected,) = pipeline([text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}])
        assert_same(answer, expected)
    assert "tokens, and the build takes" in refusal


@pytest.fixture(scope="module")
def talker(project, tmp_path_factory):
    """This machine's build of a language model whose package is installed."""
    folder, sizes = tmp_path_factory.mktemp("talker"), checkpoints.SIZES | {"max_position_embeddings": 160}
    checkpoints.save(folder / "saved", "llama", sizes, chat_template=checkpoints.RICH_TEMPLATE)
    opcarve.build(folder / "saved", task="generate", out=folder / "host")
    opcarve.build(folder / "saved", task="generate", target="wasm32", out=folder / "wasm")
    install(folder / "wasm", "talker", project[0])
    return opcarve.load(folder / "host")


def test_node_generates_chats_samples_and_streams(project, talker):
    calls = [("Once", {}), (QUESTION, {"template_variables": {"brief": True}}), ("Once", {"temperature": 0})]
    calls += [("Once", {"seed": 7, "temperature": 0.8, "top_k": 5}), ("Once", {"do_sample": True, "seed": 0})]
    calls = [(prompt, options | {"max_new_tokens": 12}) for prompt, options in calls] + [("So", {"min_new_tokens": 30})]
    expression = f"""[{json.dumps(calls)}.map((call) => [model.generate(...call), [...model.stream(...call)].join("")]),
        [1, 2].map(() => model.generate("a", {{ temperature: 2, min_new_tokens: 20 }})),
        [{{ temperature: 1, top_p: 7 }}, {{ beams: 2 }}, {{ top_k: 3 }}, {{ temperature: -1 }}].map(
            (options) => failure(() => model.stream("a", options))),
        (console.warn = (text) => (globalThis.warned = text),
            model.generate("a", {{ min_new_tokens: 999 }}), warned)]"""
    replies, unseeded, refusals, warning = in_node(project[0], "talker", expression)
    assert replies == [[talker.generate(prompt, **options)] * 2 for prompt, options in calls]
    assert unseeded[0] != unseeded[1] and "fills the context window of 160 tokens" in warning
    causes = "top_p is 7", "no option beams", "only to sampling", "temperature is -1"
    assert all(cause in refusal for cause, refusal in zip(causes, refusals, strict=True))


def test_node_gives_a_conversation_the_tokens_that_python_does(project, talker):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "</s>", "late": None}}}
    called = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "\n So. \n"}
    taken = [
        ([{"role": "user", "content": "\x1c a</s>b \ufeff"}], {}),
        ([*QUESTION, called, {"role": "tool", "content": "6", "tool_call_id": "a"}], {"tools": [call]}),
        ([*QUESTION, {"role": "assistant", "content": "\n Yes", "name": None}], {"add_generation_prompt": False}),
        ([{"role": "user", "content": [{"type": "text", "text": "So?"}]}], {}),
    ]
    refused = [(QUESTION, {"enable_thinking": False}), ([QUESTION[0] | {"images": ["cat.jpg"]}], {})]
    expression = f"""[{json.dumps(taken)}.map((call) => model.tokenize(...call)),
        {json.dumps(refused)}.map((call) => failure(() => model.tokenize(...call)))]"""
    tokens, refusals = in_node(project[0], "talker", expression)
    assert tokens == [talker.tokenize(*call) for call in taken]
    assert "does not read enable_thinking" in refusals[0] and "does not read images" in refusals[1]


def _with_byte_fallback():
    pieces = [
        "<unk>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "▁▁",
        "▁the",
        *map(chr, range(33, 127)),
        *"σςé",
    ]
    tokenizer = Tokenizer(models.Unigram([(piece, -5.0 + len(piece) / 9) for piece in pieces], 0, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return tokenizer


@pytest.mark.parametrize(
    "name",
    [
        "synthetic",
        *(
            pytest.param(name, marks=pytest.mark.sweep)
            for name in ("google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base")
        ),
    ],
)
def test_node_gives_the_verified_tokens_or_refuses_the_text(project, talker, name):
    is_real = name != "synthetic"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer if is_real else _with_byte_fallback()
    everyday = ["ΔΗΜΟΣ ΑΘΗΝΑΣ", "नमस्ते", "한국어", "日本語です。", "½ x² ١٢", "❤️ 👍🏽", "\r\n", "  ", "the", "it's 12!!"]
    seeded = random.Random(0)

    def piece():
        odd = [chr(seeded.randrange(0xD800)), chr(seeded.randrange(0x250)), "e\u0301", "\ufeff", "\x85", "\U00020000"]
        return seeded.choice([*everyday, *odd])

    texts = [*everyday, *("".join(piece() for _ in range(4)) for _ in range(1000))]
    data = [json.loads(tokenizer.to_str()), tokenizer_settings(tokenizer), texts]
    (project[0] / "data.json").write_text(json.dumps(data))
    program = """import fs from "fs"; import { TextTokenizer } from "./node_modules/talker/task/text.js";
        const [description, settings, all] = JSON.parse(fs.readFileSync("data.json"));
        const tokenizer = new TextTokenizer(description, settings);
        const tokens = all.map((text) => { try { return tokenizer.encodeBare(text); } catch { return null; } });
        console.log(JSON.stringify([tokens, tokenizer.decode(settings.decoded[0], false)]));"""
    tokens, decoded = json.loads(run("node", "--input-type=module", "-e", program, cwd=project[0]))
    expected = [encoding.ids for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)]
    assert tokens[: len(everyday)] == expected[: len(everyday)] and decoded == data[1]["decoded"][1]
    assert [
        text for text, ours, theirs in zip(texts, tokens, expected, strict=True) if ours not in (None, theirs)
    ] == []


def test_a_folder_of_the_users_is_never_overwritten(project, tmp_path):
    (tmp_path / "package.json").write_text('{"name": "theirs", "files": []}')
    with pytest.raises(opcarve.InputError, match="choose a new or empty folder"):
        opcarve.package(project[0].parent / "wasm", format="npm", out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["package.json"]


@pytest.mark.parametrize("task", ["transcribe", "classify"])
def test_a_task_on_audio_or_pictures_is_sent_to_a_wheel(tmp_path, task):
    contents = Contents(folder=tmp_path, manifest={"task": task, "files": ["task.json"]}, name="media", version="1.0.0")
    with pytest.raises(opcarve.InputError, match=r"tasks on text alone; .*--format wheel"):
        task_package(contents)
