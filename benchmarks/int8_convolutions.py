"""This script compares convolutional networks in static int8 with ONNX Runtime's, as it and OpenVINO run them.

All are calibrated on the same pictures, and their top-1 is compared with float32's on crops of other photographs.
Without `--pictures` those are scikit-image's. Builds, the peers' models and their classes are kept, by the pictures
and by the compiler's sources, so a run after `--prepare` only takes times.
"""

import argparse
import hashlib
import json
import multiprocessing
import random
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image
from shared import range_text, ratio_text, seconds_of, table_header, table_row

import opcarve

PRETRAINED = {
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "efficientnet-b0": "efficientnet_b0.ra_in1k",
    "resnext50": "resnext50_32x4d.a1h_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
}
"""DenseNet is left out, since OpenVINO 2026.5 crashes on ONNX Runtime's quantised model of it."""
SEEDED = ("regnety_008",)
BATCHES = 1, 4
THREAD_COUNTS = 1, 2
RUNTIMES = "opcarve", "onnxruntime", "openvino"
HEADINGS = (
    "Model", "Batch", "Threads", *(f"{runtime}, ms" for runtime in RUNTIMES), "Ratio", "By round", "Roofline",
    "Top-1, in that order", "Worst error", "Not in int8", "kB",
)  # fmt: skip

ROUNDS = 5
TURN_SECONDS = 0.7
MIN_RUNS = 10

SIDE = 224
IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
IMAGENET_STD = np.float32([0.229, 0.224, 0.225])
CALIBRATION_CROPS = 64
EVALUATION_CROPS = 400
CALIBRATION_PHOTOGRAPHS = "astronaut.png", "coffee.png", "coins.png", "gravel.png", "retina.jpg", "clock_motion.png"
EVALUATION_PHOTOGRAPHS = "chelsea.png", "motorcycle_left.png", "rocket.jpg", "camera.png", "brick.png", "ihc.png"

NO_ERROR_BOUND = 100.0
"""The peers quantise every layer whatever the error, and so does opcarve with this. The table gives its worst relative
error on the calibration pictures, which the default bound of 0.25 may refuse."""


def crops(paths, count, min_share):
    """Return seeded squares of each picture in turn, of at least `min_share` of its shorter side, as model inputs."""
    generator = random.Random(0)
    inputs = []
    for number in range(count):
        with Image.open(paths[number % len(paths)]) as picture:
            side = generator.uniform(min_share, 1) * min(picture.size)
            left, top = (generator.uniform(0, size - side) for size in picture.size)
            square = picture.convert("RGB").resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        normalised = (np.float32(square) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        inputs.append(normalised.transpose(2, 0, 1)[None].copy())
    return inputs


def load_pictures(folder):
    """Return the inputs for calibration and those for evaluation, which come from different photographs."""
    if folder is None:
        data = Path(find_spec("skimage").origin).with_name("data")
        return (
            crops([data / name for name in CALIBRATION_PHOTOGRAPHS], CALIBRATION_CROPS, min_share=0.3),
            crops([data / name for name in EVALUATION_PHOTOGRAPHS], EVALUATION_CROPS, min_share=0.3),
        )
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in Image.registered_extensions())
    if len(paths) <= CALIBRATION_CROPS:
        sys.exit(f"{folder} has {len(paths)} pictures; give more than {CALIBRATION_CROPS}")
    random.Random(0).shuffle(paths)
    others = paths[CALIBRATION_CROPS:]
    return crops(paths, CALIBRATION_CROPS, min_share=0.8), crops(others, len(others), min_share=0.8)


def in_batches(pictures, batch):
    return [np.concatenate(pictures[first : first + batch]) for first in range(0, len(pictures) - batch + 1, batch)]


def cached_folder(folder, fill):
    """Return the folder, after calling `fill` on it unless an earlier run has finished doing so."""
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        fill(folder)
        (folder / "done").touch()
    return folder


def capture_model(name, batch):
    # The timed processes import this file, and must not load torch.
    import timm_models
    import torch

    from opcarve.capture.pipeline import capture

    if name in PRETRAINED:
        model = timm_models.timm().create_model(PRETRAINED[name], pretrained=True).eval()
    else:
        model, _ = getattr(timm_models, name)()
    return capture(model, (torch.zeros(batch, 3, SIDE, SIDE),))


def quantise_for_peers(name, samples, folder):
    """Quantise as ONNX Runtime advises for x86: QDQ, unsigned activations, and signed weights scaled by channel."""
    from onnxruntime import quantization

    from opcarve.benchmarking.peers.onnxruntime import int8_sums_saturate
    from opcarve.operators.vendors.onnx import exporters

    class Reader(quantization.CalibrationDataReader):
        feeds = iter({"x": sample} for sample in samples)

        def get_next(self):
            return next(self.feeds, None)

    exporters.export(capture_model(name, len(samples[0])).program, folder / "exported.onnx")
    quantization.quant_pre_process(folder / "exported.onnx", folder / "float32.onnx", skip_symbolic_shape=True)
    quantization.quantize_static(
        folder / "float32.onnx",
        folder / "int8.onnx",
        Reader(),
        per_channel=True,
        reduce_range=int8_sums_saturate(),
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    (folder / "exported.onnx").unlink()


def count_flops(module, batch):
    """Return the model's FLOPs, with every convolution counted as a direct one."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        module(torch.zeros(batch, 3, SIDE, SIDE))
    return counter.get_total_flops()


def build(name, samples, folder):
    """Build the model in int8, and save beside it the facts that the table gives of the build."""
    import torch

    batch = len(samples[0])
    captured = capture_model(name, batch)
    result = opcarve.build(
        captured,
        out=folder / "build",
        precision="int8",
        samples=[(torch.from_numpy(sample),) for sample in samples],
        error_bound=NO_ERROR_BOUND,
    )
    unquantised = sum(weight.format != "int8" for weight in result.weights)
    facts = {
        "code_bytes": result.code_bytes,
        "unquantised": f"{unquantised} of {len(result.weights)}",
        "worst_error": result.verification.relative_error,
        "flops": count_flops(captured.module, batch),
    }
    (folder / "facts.json").write_text(json.dumps(facts))


def digest(parts):
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:12]


def load(runtime, path, threads):
    """Return a function from a batch of pictures to its logits."""
    if runtime == "opcarve":
        return opcarve.load(path, threads=threads)
    if runtime == "openvino":
        from opcarve.operators.vendors.openvino import open_request

        request = open_request(path, threads)
        return lambda pictures: request.infer([pictures], share_inputs=True, share_outputs=True)[0]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda pictures: session.run(None, {"x": pictures})[0]


def top1_classes(runtime, path, batches, saved):
    """Return each picture's most likely class. The file `saved` keeps them for the next run."""
    if not saved.exists():
        logits_of = load(runtime, path, threads=1)
        saved.write_text(json.dumps([logits_of(pictures).argmax(-1).tolist() for pictures in batches]))
    return np.array(json.loads(saved.read_text()))


def top1_agreement(paths, float32, batches):
    """Return a cell with each runtime's share of top-1 classes that are float32's."""
    expected = top1_classes("onnxruntime", float32, batches, float32.with_suffix(".json"))
    shares = []
    for runtime, path in paths.items():
        classes = top1_classes(runtime, path, batches, path.with_name(f"{runtime}.json"))
        shares.append(f"{np.mean(classes == expected):.1%}")
    return " / ".join(shares)


@dataclass(frozen=True)
class Prepared:
    """A Prepared holds one model at one batch size, ready to be timed."""

    name: str
    pictures: np.ndarray
    """The batch that is timed."""
    paths: dict[str, Path]
    """The model that each runtime loads."""
    facts: dict
    top1: str


def prepare(name, batch, calibration, evaluation, cache):
    """Quantise one model for every runtime and compare their classes, unless the cache has all that already."""
    print(f"preparing {name} at batch {batch}", file=sys.stderr, flush=True)
    samples, batches = in_batches(calibration, batch), in_batches(evaluation, batch)
    sources = (Path(opcarve.__file__).parent / "native").rglob("*.*")
    version = digest(path.read_bytes() for path in sorted(sources) if path.suffix != ".pyc")
    theirs = cached_folder(cache / f"{name}-{batch}-peers", partial(quantise_for_peers, name, samples))
    ours = cached_folder(cache / f"{name}-{batch}-{version}", partial(build, name, samples))
    paths = {"opcarve": ours / "build", "onnxruntime": theirs / "int8.onnx", "openvino": theirs / "int8.onnx"}
    top1 = top1_agreement(paths, theirs / "float32.onnx", batches) + (", seeded weights" if name in SEEDED else "")
    return Prepared(name, batches[0], paths, json.loads((ours / "facts.json").read_text()), top1)


def turn_milliseconds(runtime, path, threads, pictures):
    """Return the median time of the runs of one turn, of which the first quarter only warm up."""
    logits_of = load(runtime, path, threads)
    times = []
    deadline = time.perf_counter() + TURN_SECONDS
    while time.perf_counter() < deadline or len(times) < MIN_RUNS:
        times.append(seconds_of(logits_of, pictures))
    return 1000 * statistics.median(times[len(times) // 4 :])


def time_in_turns(paths, threads, pictures, round_count):
    """Return each runtime's time in every round. A turn has a process of its own, so that no thread spins on."""
    rounds = {runtime: [] for runtime in RUNTIMES}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for number in range(round_count):
            for runtime in np.roll(RUNTIMES, number).tolist():
                turn = pool.submit(turn_milliseconds, runtime, paths[runtime], threads, pictures)
                rounds[runtime].append(turn.result())
    return rounds


def print_rows(model, round_count, probe):
    """Time one prepared model, and print a row for each thread count."""
    facts = model.facts
    for threads in THREAD_COUNTS:
        rounds = time_in_turns(model.paths, threads, model.pictures, round_count)
        medians = {runtime: statistics.median(times) for runtime, times in rounds.items()}
        ratios = [min(theirs) / ours for ours, *theirs in zip(*rounds.values(), strict=True)]
        floor_ms = facts["flops"] / probe.peak_gflops(threads, "int8") / 1e6
        cells = [model.name, len(model.pictures), threads, *(f"{median:.2f}" for median in medians.values())]
        cells += [ratio_text(statistics.median(ratios)), range_text(ratios), f"{floor_ms / medians['opcarve']:.0%}"]
        cells += [model.top1, f"{facts['worst_error']:.2f}", facts["unquantised"], f"{facts['code_bytes'] / 1e3:.0f}"]
        print(table_row(cells), flush=True)


def main():
    from opcarve.benchmarking.roofline import RooflineProbe

    known = [*PRETRAINED, *SEEDED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=known, help=f"any of {', '.join(known)}")
    parser.add_argument("--pictures", type=Path, help="a folder of photographs, such as ImageNet's")
    parser.add_argument("--cache", type=Path, default=Path("out/int8-convolutions"))
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--prepare", action="store_true", help="fill the cache, and take no times")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in known]:
        parser.error(f"unknown model {unknown[0]}; choose from {', '.join(known)}")
    calibration, evaluation = load_pictures(options.pictures)
    cache = options.cache / digest(picture.data for picture in (*calibration, *evaluation))
    models = [
        prepare(name, batch, calibration, evaluation, cache) for name in options.models for batch in options.batches
    ]
    if options.prepare:
        return
    probe = RooflineProbe(cache / "roofline")
    print(table_header(HEADINGS))
    for model in models:
        print_rows(model, options.rounds, probe)


if __name__ == "__main__":
    main()
