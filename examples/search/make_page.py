"""Build an embedding model for WebAssembly, package it, and bundle the search page with it."""

import argparse
import shutil
import subprocess
from pathlib import Path

import opcarve

HERE = Path(__file__).parent
LOADERS = "--loader:.wasm=file", "--loader:.weights=file", "--loader:.json=file"


def bundle(build, out):
    """As a web project would: `npm pack`, install, bundle. Returns the folder to serve."""
    opcarve.package(build, format="npm", name="embedder", out=out / "package")
    (project := out / "project").mkdir(exist_ok=True)
    (project / "package.json").write_text("{}\n")
    shutil.copy(HERE / "search.js", project)

    def run(*command):
        return subprocess.run(command, cwd=project, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    archive = run("npm", "pack", "--silent", "../package")
    run("npm", "install", "--silent", "--no-audit", "--no-fund", f"./{archive}", "esbuild")
    settings = "--bundle", "--minify", "--format=esm", "--log-level=warning", "--outdir=../site"
    run("node_modules/.bin/esbuild", "search.js", *settings, *LOADERS)
    shutil.copy(HERE / "index.html", out / "site")
    return out / "site"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--out", type=Path, default=Path("out/search"))
    options = parser.parse_args()
    opcarve.build(options.model, task="embed", target="wasm32", precision=options.precision, out=options.out / "build")
    print(f"the page is in {bundle(options.out / 'build', options.out)}")


if __name__ == "__main__":
    main()
