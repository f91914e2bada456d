"""This script makes Python environments for the peers whose requirements conflict with opcarve's, and keeps them."""

import subprocess
import sys

from shared import CACHE

REQUIREMENTS = {
    "onnx": ["torch==2.13.0", "sentence-transformers<6", "optimum-onnx[onnxruntime]", "faster-whisper"],
    "openvino": ["torch==2.13.0", "sentence-transformers[openvino]"],
    "without-torch": ["numpy", "tokenizers<1"],
}


def python_of(name):
    """Return the interpreter of an environment, which is made anew if it lacks the present requirements."""
    folder = CACHE / f"python-{name}"
    python = folder / "bin/python"
    installed = folder / "requirements.txt"
    wanted = "\n".join(REQUIREMENTS[name])
    if not installed.exists() or installed.read_text() != wanted:
        print(f"installing {', '.join(REQUIREMENTS[name])} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        pip = [python, "-I", "-m", "pip", "--quiet"]
        subprocess.run([*pip, "install", "--no-compile", *REQUIREMENTS[name]], check=True)
        # No peer reads pictures, and a torchvision for another build of torch would keep transformers from loading.
        subprocess.run([*pip, "uninstall", "--yes", "torchvision"], check=True, stderr=subprocess.DEVNULL)
        installed.write_text(wanted)
    return python


if __name__ == "__main__":
    for environment in sys.argv[1:] or REQUIREMENTS:
        python_of(environment)
