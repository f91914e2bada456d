"""Python environments for the peers whose requirements conflict with opcarve's, made once and kept in the cache."""

import subprocess
import sys

import platformdirs

HOME = platformdirs.user_cache_path("opcarve-benchmarks")
REQUIREMENTS = {
    "onnx": ["torch==2.13.0", "sentence-transformers<6", "optimum-onnx[onnxruntime]", "faster-whisper"],
    "openvino": ["torch==2.13.0", "sentence-transformers[openvino]"],
    "without-torch": ["numpy", "tokenizers<1"],
}


def python_of(name):
    folder, wanted = HOME / f"python-{name}", "\n".join(REQUIREMENTS[name])
    python, installed = folder / "bin/python", folder / "requirements.txt"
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
    for each in sys.argv[1:] or REQUIREMENTS:
        python_of(each)
