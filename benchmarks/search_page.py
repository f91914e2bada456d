"""The search page beside transformers.js in a real browser: the code that each downloads, and its time to embed.

Both run all-MiniLM-L6-v2 in int8 on one thread, as a page without cross-origin isolation does, and embed one
model-written sentence at a time. Exits with 1 if opcarve is slower, or its code is over a fiftieth of the size.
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

import opcarve
from browser import open_page, served

ROOT = Path(__file__).parents[1]
MODEL, PEERS_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PEER = "@huggingface/transformers@4.3.2"
SENTENCES = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()[::4]
PEERS_SCRIPT = """
import { env, pipeline } from "@huggingface/transformers";
Object.assign(env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: "/" });
// The files that it would take from a CDN, from this server.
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
    opcarve.build(f"hf:{MODEL}", task="embed", target="wasm32", precision="int8", out=work / "build")
    return runpy.run_path(ROOT / "examples/search/make_page.py")["bundle"](work / "build", work)


def peers_site(work):
    (site := work / "site").mkdir(parents=True, exist_ok=True)
    subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", work, PEER, "esbuild"], check=True)
    (work / "main.js").write_text(PEERS_SCRIPT)
    settings = "--bundle", "--minify", "--format=esm", "--log-level=warning", "--outdir=site"
    subprocess.run(["node_modules/.bin/esbuild", "main.js", *settings], cwd=work, check=True)
    shutil.copytree(work / "node_modules/onnxruntime-web/dist", site / "runtime", dirs_exist_ok=True)
    snapshot_download(PEERS_MODEL, local_dir=site / "model", allow_patterns=["*.json", "onnx/model_quantized.onnx"])
    (site / "index.html").write_text('<link rel="icon" href="data:,"><script type="module" src="main.js"></script>')
    return site


def measure(site, rounds):
    """The bytes of code that the page asked for, the milliseconds a sentence in each round, and the embeddings."""
    with served(site) as address, open_page(address) as visit:
        visit.page.wait_for_function("globalThis.model", timeout=120_000)
        _, *turns = (visit.page.evaluate(TURN, SENTENCES) for _ in range(rounds + 1))
        files = {site / urlsplit(each).path[1:] for each in visit.requests if each.startswith(address)}
    code = sum(file.stat().st_size for file in files if file.suffix in (".js", ".mjs", ".wasm"))
    return code, [milliseconds for milliseconds, _ in turns], np.array(turns[0][1])


def main():
    from sentence_transformers import SentenceTransformer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=ROOT / "out/search-benchmark")
    options = parser.parse_args()
    work, exact = options.work.resolve(), SentenceTransformer(MODEL).encode(SENTENCES)
    sites = {"opcarve": our_site(work / "opcarve"), PEER: peers_site(work / "peer")}
    sizes, times, cosines = {}, {name: [] for name in sites}, {}
    for name in (*sites, *reversed(sites)):
        sizes[name], milliseconds, rows = measure(sites[name], options.rounds)
        times[name] += milliseconds
        cosines[name] = (rows * exact).sum(1).min()
    medians = {name: statistics.median(each) for name, each in times.items()}
    print("| | Code, bytes | A sentence | Least cosine to float32 |\n|---|--:|--:|--:|")
    for name in sites:
        print(f"| {name} | {sizes[name]:,} | {medians[name]:.1f} ms | {cosines[name]:.4f} |")
    return medians["opcarve"] >= medians[PEER] or 50 * sizes["opcarve"] > sizes[PEER]


if __name__ == "__main__":
    sys.exit(main())
