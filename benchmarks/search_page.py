"""This script compares the search page with transformers.js in a browser: the code downloaded, and the time to embed.

Both run all-MiniLM-L6-v2 in int8 on one thread, as a page without cross-origin isolation does, and embed one
model-written sentence at a time. It exits with 1 if opcarve is slower, or its code is over a fiftieth of the size.
"""

import argparse
import runpy
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from huggingface_hub import snapshot_download
from shared import sentences, table_header, table_row

import opcarve
from browser import open_page, served

ROOT = Path(__file__).parents[1]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEERS_MODEL = "Xenova/all-MiniLM-L6-v2"
PEER = "@huggingface/transformers@4.3.2"
SENTENCES = sentences()[::4]
MAX_CODE_SHARE = 1 / 50
PEERS_SCRIPT = """
import { env, pipeline } from "@huggingface/transformers";
Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: "/" });
// The files that it would take from a CDN come from this server.
const paths = env.backends.onnx.wasm.wasmPaths;
for (const kind in paths) paths[kind] = `${location.origin}/runtime/${paths[kind].split("/").pop()}`;
const extract = await pipeline("feature-extraction", "model", { dtype: "q8" });
globalThis.model = { embed: async (text) => (await extract(text, { pooling: "mean", normalize: true })).data };
"""
TURN = """async (texts) => {
    const rows = [], start = performance.now();
    for (const text of texts) rows.push(await model.embed(text));
    return [(performance.now() - start) / texts.length, rows.map((row) => Array.from(row))];
}"""


def our_site(work):
    """Build the example's page, and return its folder."""
    opcarve.build(f"hf:{MODEL}", task="embed", target="wasm32", precision="int8", out=work / "build")
    return runpy.run_path(ROOT / "examples/search/make_page.py")["bundle"](work / "build", work)


def peers_site(work):
    """Build a page that offers the same `model.embed` through transformers.js, and return its folder."""
    site = work / "site"
    site.mkdir(parents=True, exist_ok=True)
    subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", work, PEER, "esbuild"], check=True)
    (work / "main.js").write_text(PEERS_SCRIPT)
    settings = "--bundle", "--minify", "--format=esm", "--log-level=warning", "--outdir=site"
    subprocess.run(["node_modules/.bin/esbuild", "main.js", *settings], cwd=work, check=True)
    shutil.copytree(work / "node_modules/onnxruntime-web/dist", site / "runtime", dirs_exist_ok=True)
    snapshot_download(PEERS_MODEL, local_dir=site / "model", allow_patterns=["*.json", "onnx/model_quantized.onnx"])
    (site / "index.html").write_text('<link rel="icon" href="data:,"><script type="module" src="main.js"></script>')
    return site


def measure(site, rounds):
    """Return the bytes of code that the page fetched, each round's milliseconds a sentence, and the embeddings."""
    with served(site) as address, open_page(address) as visit:
        visit.page.wait_for_function("globalThis.model", timeout=120_000)
        visit.page.evaluate(TURN, SENTENCES)  # This turn only warms up.
        turns = [visit.page.evaluate(TURN, SENTENCES) for _ in range(rounds)]
        files = {site / urlsplit(url).path.removeprefix("/") for url in visit.requests if url.startswith(address)}
    code_bytes = sum(file.stat().st_size for file in files if file.suffix in (".js", ".mjs", ".wasm"))
    milliseconds, embeddings = zip(*turns, strict=True)
    return code_bytes, milliseconds, np.array(embeddings[0])


def main():
    from sentence_transformers import SentenceTransformer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=ROOT / "out/search-benchmark")
    options = parser.parse_args()
    work = options.work.resolve()
    expected = SentenceTransformer(MODEL).encode(SENTENCES)
    sites = {"opcarve": our_site(work / "opcarve"), PEER: peers_site(work / "peer")}
    sizes, cosines = {}, {}
    times = {name: [] for name in sites}
    for name in (*sites, *reversed(sites)):  # In this order, a steady drift of the machine reaches both alike.
        sizes[name], milliseconds, embeddings = measure(sites[name], options.rounds)
        times[name] += milliseconds
        cosines[name] = (embeddings * expected).sum(1).min()
    medians = {name: statistics.median(milliseconds) for name, milliseconds in times.items()}
    print(table_header(["", "Code, bytes", "A sentence", "Least cosine to float32"]))
    for name in sites:
        print(table_row([name, f"{sizes[name]:,}", f"{medians[name]:.1f} ms", f"{cosines[name]:.4f}"]))
    return medians["opcarve"] >= medians[PEER] or sizes["opcarve"] > MAX_CODE_SHARE * sizes[PEER]


if __name__ == "__main__":
    sys.exit(main())
