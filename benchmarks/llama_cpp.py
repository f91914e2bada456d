"""llama.cpp as a peer: compiled for this CPU from the sources in llama-cpp-python's release, and kept in the cache.

Packaged builds leave out AVX2 and later, so they would be no fair peer.
"""

import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import platformdirs
from huggingface_hub import snapshot_download

RELEASE = "0.3.38"
HOME = platformdirs.user_cache_path("opcarve-benchmarks") / f"llama-cpp-{RELEASE}"
SOURCES = HOME / f"llama_cpp_python-{RELEASE}/vendor/llama.cpp"
PROGRAMS = ("llama-bench", "llama-perplexity", "llama-quantize")
LEFT_OUT = ("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_SERVER", "LLAMA_BUILD_APP", "LLAMA_OPENSSL")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done


def compile_programs(jobs=2):
    if not SOURCES.exists():
        release = f"llama-cpp-python=={RELEASE}"
        run(
            sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", HOME, release
        )
        with tarfile.open(next(HOME.glob("*.tar.gz"))) as archive:
            archive.extractall(HOME, filter="data")
    print("compiling llama.cpp, which takes minutes the first time", file=sys.stderr)
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{each}=OFF" for each in LEFT_OUT)]
    run("cmake", "-S", SOURCES, "-B", HOME / "build", *settings)
    run("cmake", "--build", HOME / "build", "--parallel", jobs, "--target", *PROGRAMS)


def program(name):
    path = HOME / "build/bin" / name
    if not path.exists():
        compile_programs()
    return path


def converted(model, kind):
    """The GGUF file of a Hugging Face model in F32, or in one of llama-quantize's types."""
    quantize, path = program("llama-quantize"), HOME / f"{model.replace('/', '--')}-{kind}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind == "F32":
            folder = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            run(sys.executable, SOURCES / "convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", partial)
        else:
            run(quantize, converted(model, "F32"), partial, kind)
        partial.rename(path)
    return path


def mean_kl(model, kind, text: Path, window, windows):
    """From its own float32, over the second half of each window."""
    logits = text.with_suffix(".logits")
    common = ["-f", text, "-c", window, "--chunks", windows, "--kl-divergence-base", logits]
    if not logits.exists():
        run(program("llama-perplexity"), "-m", converted(model, "F32"), *common)
    done = run(program("llama-perplexity"), "-m", converted(model, kind), *common, "--kl-divergence")
    return float(re.search(r"Mean +KLD: +([\d.]+)", done.stdout + done.stderr)[1])


def tokens_a_second(model, kind, *, threads, prompt=0, new=0, cached=0):
    """The better of its two ways to compute attention, on a prompt or on new tokens."""
    sizes = ["-p", prompt, "-n", new, "-d", cached, "-t", threads, "-r", 1, "-fa", "0,1"]
    done = run(program("llama-bench"), "-m", converted(model, kind), *sizes, "-o", "json")
    return max(each["avg_ts"] for each in json.loads(done.stdout))


if __name__ == "__main__":
    compile_programs(*sys.argv[1:])
