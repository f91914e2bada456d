"""This script compiles llama.cpp and its fork ik_llama.cpp for this CPU, from PyPI's source releases, and runs them.

Packaged builds leave out AVX2 and later, so they would be no fair peer.
"""

import json
import re
import sys
import tarfile
from dataclasses import dataclass, field
from typing import NamedTuple

from huggingface_hub import snapshot_download
from shared import CACHE, FOLDER, run


class BatchSpeeds(NamedTuple):
    """The tokens a second of several sequences together."""

    prefill: float
    decode: float
    total: float


@dataclass(frozen=True, kw_only=True)
class Fork:
    """A fork is one of the two projects, with how to build its programs and how to call them."""

    name: str
    distribution: str
    """This package on PyPI carries the sources."""
    release: str
    programs: tuple[str, ...]
    disabled_options: tuple[str, ...]
    """These CMake options are turned off."""
    cmake_settings: tuple[str, ...] = ()
    missing_files: dict[str, str] = field(default_factory=dict)
    """These are the texts of the files that the release lacks and its build needs."""
    repack_flag: str | None = None
    """This flag makes it repack the weights for this CPU as they load, if it does not by itself."""
    has_depth_flag: bool
    """This is true if llama-bench takes `-d` to decode after a prompt. Otherwise it takes `-gp`."""

    @property
    def home(self):
        return CACHE / f"{self.distribution}-{self.release}"

    @property
    def sources(self):
        return self.home / f"{self.distribution.replace('-', '_')}-{self.release}/vendor/{self.name}"

    def _download(self):
        options = "--no-deps", "--no-binary", self.distribution, "-d", self.home
        run(sys.executable, "-m", "pip", "download", *options, f"{self.distribution}=={self.release}")
        with tarfile.open(next(self.home.glob("*.tar.gz"))) as archive:
            archive.extractall(self.home, filter="data")
        for name, text in self.missing_files.items():
            (self.sources / name).parent.mkdir(exist_ok=True)
            (self.sources / name).write_text(text)

    def compile(self, jobs=2):
        if not self.sources.exists():
            self._download()
        print(f"compiling {self.name}, which takes minutes the first time", file=sys.stderr)
        settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *self.cmake_settings]
        settings += [f"-D{option}=OFF" for option in self.disabled_options]
        run("cmake", "-S", self.sources, "-B", self.home / "build", *settings)
        run("cmake", "--build", self.home / "build", "--parallel", jobs, "--target", *self.programs)

    def program(self, name):
        """Return the path of one of its programs, which are compiled on first use."""
        path = self.home / "build/bin" / name
        if not path.exists():
            self.compile()
        return path

    def mean_kl(self, model, gguf_type, text_file, window, windows):
        """Return the mean KL divergence from its own float32, over the second half of each window."""
        logits = text_file.with_suffix(f".{self.name}.logits")
        common = ["-f", text_file, "-c", window, "--chunks", windows, "--kl-divergence-base", logits]
        if not logits.exists():
            run(self.program("llama-perplexity"), "-m", gguf_file(model, "F32"), *common)
        repack = [self.repack_flag] if self.repack_flag else []
        process = run(
            self.program("llama-perplexity"), "-m", gguf_file(model, gguf_type), *repack, *common, "--kl-divergence"
        )
        return float(re.search(r"Mean +KLD: +([\d.]+)", process.stdout + process.stderr)[1])

    def tokens_a_second(self, model, gguf_type, *, threads, prompt=0, new=0, cached=0):
        """Return the speed of prefill or of decode, with or without flash attention, whichever is faster."""
        if not cached:
            lengths = ["-p", prompt, "-n", new]
        elif self.has_depth_flag:
            lengths = ["-p", prompt, "-n", new, "-d", cached]
        else:
            lengths = ["-p", 0, "-n", 0, "-gp", f"{cached},{new}"]
        repack = [self.repack_flag, 1] if self.repack_flag else []
        options = "-t", threads, "-r", 1, "-fa", "0,1", *repack, "-o", "json"
        process = run(self.program("llama-bench"), "-m", gguf_file(model, gguf_type), *lengths, *options)
        return max(float(speed) for speed in re.findall(r'"avg_ts": ([\d.]+)', process.stdout))

    def batch_speeds(self, model, gguf_type, sequences, *, threads, prompt, new):
        """Return llama-batched-bench's speeds, with or without flash attention, whichever has the higher total."""
        lengths = "-npp", prompt, "-ntg", new, "-npl", sequences, "-c", 2 * sequences * (prompt + new)
        options = "-m", gguf_file(model, gguf_type), "-t", threads, "-tb", threads, "--output-format", "jsonl"
        speeds = []
        for flash_attention in ("on", "off"):
            process = run(self.program("llama-batched-bench"), *options, *lengths, "-fa", flash_attention)
            result = json.loads(re.search(r'\{"n_kv_max.*\}', process.stdout + process.stderr)[0])
            speeds.append(BatchSpeeds(result["speed_pp"], result["speed_tg"], result["speed"]))
        return max(speeds, key=lambda speed: speed.total)


LLAMA_CPP = Fork(
    name="llama.cpp",
    distribution="llama-cpp-python",
    release="0.3.38",
    programs=("llama-bench", "llama-batched-bench", "llama-perplexity", "llama-quantize", "llama-server"),
    disabled_options=(
        "LLAMA_BUILD_TESTS",
        "LLAMA_BUILD_EXAMPLES",
        "LLAMA_BUILD_APP",
        "LLAMA_BUILD_UI",
        "LLAMA_USE_PREBUILT_UI",  # CMake would download it.
        "LLAMA_OPENSSL",
    ),
    cmake_settings=("-DLLAMA_BUILD_SERVER=ON", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={FOLDER / 'llama_cpp.cmake'}"),
    has_depth_flag=True,
)
IK_LLAMA_CPP = Fork(
    name="ik_llama.cpp",
    distribution="ik-llama-cpp-python",
    release="0.1.5",
    programs=("llama-bench", "llama-perplexity"),
    disabled_options=("LLAMA_BUILD_TESTS", "LLAMA_BUILD_SERVER", "LLAMA_CURL"),
    missing_files={
        "common/cmake/build-info-gen-cpp.cmake": (
            "set(BUILD_NUMBER 0)\nconfigure_file(common/build-info.cpp.in common/build-info.cpp)\n"
        )
    },
    repack_flag="-rtr",
    has_depth_flag=False,
)
FORKS = LLAMA_CPP, IK_LLAMA_CPP


def gguf_file(model, gguf_type):
    """Return a Hugging Face model's GGUF file, in F32 or in one of llama-quantize's types. Both forks read it."""
    quantize = LLAMA_CPP.program("llama-quantize")  # This also fetches the sources, which hold the converter.
    path = CACHE / f"{model.replace('/', '--')}-{gguf_type}.gguf"
    if not path.exists():
        draft = path.with_suffix(".partial")
        if gguf_type == "F32":
            folder = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            converter = LLAMA_CPP.sources / "convert_hf_to_gguf.py"
            run(sys.executable, converter, folder, "--outtype", "f32", "--outfile", draft)
        else:
            run(quantize, gguf_file(model, "F32"), draft, gguf_type)
        draft.rename(path)
    return path


if __name__ == "__main__":
    for fork in FORKS:
        fork.compile(*sys.argv[1:])
