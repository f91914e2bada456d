"""Make the cross builds that are too slow for the tests: real models under qemu and in Node, and the C libraries that
take zig minutes to compile the first time.

    make cross [MODELS="NAME..."]
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile
from models import MODELS

import opcarve
from opcarve.capture.pipeline import capture
from opcarve.capture.sources import demo


def build(label, model, folder, **options):
    start = time.perf_counter()
    result = opcarve.build(model, out=folder, **options)
    verification = result.verification
    state = f"largest error {verification.max_error:.1e}" if verification.ok else verification.unverified
    took = time.perf_counter() - start
    print(f"{label:14}{result.target:16}{result.code_bytes:9,} bytes {took:5.0f} s  {state}", flush=True)
    return verification


def static_fleet(folder):
    """Build one static runner for two x86-64 levels, and run it on an emulated CPU of the older."""
    assert build("demo, static", "demo", folder, target="x86_64-linux", static=True, cpu="x86-64-v2,x86-64-v3").ok
    with (folder / "model_run").open("rb") as runner:
        assert not {"PT_INTERP", "PT_DYNAMIC"} & {segment["p_type"] for segment in ELFFile(runner).iter_segments()}
    model, (image,) = demo.model()
    np.save(folder / "in.npy", image.numpy())
    subprocess.run(["qemu-x86_64", "-cpu", "Nehalem", "./model_run", "in.npy", "out.npy"], cwd=folder, check=True)
    np.testing.assert_allclose(np.load(folder / "out.npy"), model(image).detach(), rtol=1e-4)


def windows(folder):
    """Build for Windows. Nothing here runs that, so only the files are checked."""
    assert build("demo", "demo", folder, target="x86_64-windows", cpu="x86-64-v2,x86-64-v3,x86-64-v4").ok is None
    assert all((folder / name).read_bytes().startswith(b"MZ") for name in ("model.dll", "model_run.exe"))
    assert b"model_run_buffers" in (folder / "model.lib").read_bytes()
    assert b"zig/tmp" not in (folder / "libmodel.a").read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["minilm", "mobilenetv2"], metavar="MODEL")
    names = parser.parse_args().models
    if unknown := set(names) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()}; choose from {', '.join(MODELS)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            captured = capture(MODELS[name][0], shapes=MODELS[name][1])
            for target in ("aarch64-linux", "wasm32"):
                assert build(name, captured, folder, target=target).ok, "this needs qemu-user and Node"
        static_fleet(Path(folder))
        windows(Path(folder))


if __name__ == "__main__":
    main()
