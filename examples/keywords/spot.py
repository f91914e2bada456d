"""Train a keyword spotter, build it in int8 for a Cortex-M4, and let the emulated board name words that it hears."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from spotter import Spotter
from voice import WORDS, say

import opcarve

HERE = Path(__file__).parent


def recordings(count, seed):
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % len(WORDS)
    return torch.stack([say(list(WORDS)[label], generator) for label in labels]), labels


def trained(sounds, labels, steps):
    torch.manual_seed(0)
    model = Spotter(len(WORDS))
    features, optimiser = model.features(sounds), torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        batch = torch.randint(len(labels), (32,))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model.network(features[batch]), labels[batch]).backward()
        optimiser.step()
    return model.eval()


def link_firmware(out):
    (out / "words.h").write_text(f"static const char *const words[] = {{{', '.join(map(json.dumps, WORDS))}}};\n")
    core = (
        "-target",
        "thumb-linux-musleabihf",
        "-mcpu=cortex_m4+vfp4d16sp",
        "-fshort-enums",
        "-O2",
        "-fno-stack-protector",
    )
    inputs = HERE / "firmware.c", out / "spotter" / "libspotter.a", f"-I{out}", f"-I{out / 'spotter'}"
    layout = "-static", "-T", HERE / "board.ld", "-Wl,-e,start,--gc-sections", "-o", out / "firmware.elf"
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *core, *inputs, *layout], check=True)


def heard_on_board(out, sounds):
    (out / "sound").write_bytes(sounds.numpy().tobytes())
    board = "-machine", "mps2-an386", "-nodefaults", "-display", "none", "-chardev", "file,id=text,path=heard"
    host = "-semihosting-config", "enable=on,target=native,chardev=text"
    subprocess.run(
        ["qemu-system-arm", *board, *host, "-kernel", "firmware.elf"], cwd=out, check=True, capture_output=True
    )
    return (out / "heard").read_text().splitlines()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/keywords"))
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    sounds, labels = recordings(256, seed=0)
    model, samples = trained(sounds, labels, options.steps), [(sound[None],) for sound in sounds[:16]]
    settings = {"name": "spotter", "target": "cortex-m4", "precision": "int8", "samples": samples}
    build = opcarve.build(model, samples[0], out=options.out / "spotter", **settings)
    print(
        f"flash: {build.code_bytes:,} bytes of code and {build.weight_bytes:,} of weights; RAM: {build.memory_bytes:,}"
    )
    link_firmware(options.out)
    sounds, labels = recordings(8, seed=1)
    for label, heard in zip(labels, heard_on_board(options.out, sounds), strict=True):
        print(f"said {list(WORDS)[label]}, heard {heard}")


if __name__ == "__main__":
    main()
