"""Install a wheel, and the committed repository by its git URL, each into a fresh environment, and use it there."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WAYS = ("wheel", "git")
COMMANDS = (
    "build demo -o built",
    "run built",
    "report demo -o report.html",
    "build hf:sentence-transformers/all-MiniLM-L6-v2 --task embed -o embedder",
    "run embedder --text Hello",
    "package embedder --format wheel -o dist",
)


def requirement(way, pip, scratch):
    """Return the URL from which pip installs the committed source in this way."""
    if way == "git":
        return "git+" + ROOT.as_uri().replace("://", "://localhost")  # pip 23.2 wants a host.
    subprocess.run(["git", "clone", "--quiet", ROOT, scratch / "source"], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", scratch, scratch / "source"], check=True)
    return next(scratch.glob("opcarve-*.whl")).as_uri()


def try_out(way, torch, scratch):
    """Install into a fresh environment, and run the commands from a folder that holds nothing."""
    programs, empty = scratch / "venv/bin", scratch / "an empty folder"
    empty.mkdir()
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    pip = [programs / "pip", "--quiet"]
    # torch goes in first and pinned, so that no other package chooses its version.
    subprocess.run([*pip, "install", "--no-compile", torch], check=True)
    subprocess.run([*pip, "install", "--no-compile", f"opcarve[hf] @ {requirement(way, pip, scratch)}"], check=True)
    environment = {**os.environ, "PYTHONPATH": "", "OPCARVE_CACHE_DIR": str(scratch / "cache")}
    for arguments in COMMANDS:
        subprocess.run([programs / "opcarve", *arguments.split()], cwd=empty, env=environment, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WAYS)
    parser.add_argument("--torch", default="torch==2.13.0", metavar="REQUIREMENT")
    options = parser.parse_args()
    for way in [options.only] if options.only else WAYS:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                try_out(way, options.torch, Path(scratch))
            except subprocess.CalledProcessError as error:
                return f"{way}: {error}"
        print(f"{way}: installs, builds and runs", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
