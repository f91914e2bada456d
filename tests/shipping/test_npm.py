"""npm packages, packed and installed by npm, and used in Node and through bundlers in a real browser."""

import json
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import transformers
from playwright.sync_api import expect
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import opcarve
from browser import open_page, served
from opcarve.shipping.contents import Contents
from opcarve.shipping.npm_task import task_package, tokenizer_settings
from shipping.node_project import in_node, install, lines_with_type_errors, npm_install, run
from tasks import saved_models
from tasks.classify import rerankers
from tasks.classify.answers import assert_same

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/search/make_page.py")
TEXTS = ["", "A", "Hello, 世界 🙂", "Ça va?\tOui.", "[SEP] so", "Far too long. " * 40, "so so", "no no"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The search example's project, and sentence-transformers' `encode` for its model."""
    out = tmp_path_factory.mktemp("npm")
    saved = saved_models.bert(out / "bert")
    opcarve.build(saved, task="embed", target="wasm32", out=out / "wasm")
    EXAMPLE["bundle"](out / "wasm", out)
    npm_install(out / "project", "vite@6", "typescript@5")
    return out / "project", SentenceTransformer(str(saved)).encode


@pytest.mark.sweep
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
    assert lines_with_type_errors(project[0], lines) == ["model.embed(3);"]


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


@pytest.mark.sweep
def test_node_ranks_through_a_template(project, tmp_path):
    saved = rerankers.save(tmp_path / "saved")
    opcarve.build(saved, task="classify", target="wasm32", out=tmp_path / "wasm")
    install(tmp_path / "wasm", "@acme/ranks", project[0])
    ranked = in_node(project[0], "@acme/ranks", "model.rank(...data)", [rerankers.QUERY, rerankers.DOCUMENTS])
    rerankers.assert_ranks_as(ranked, CrossEncoder(str(saved)))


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
def test_node_gives_the_verified_tokens_or_refuses_the_text(project, name):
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
    program = """import fs from "fs"; import { TextTokenizer } from "./node_modules/embedder/task/text.js";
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
