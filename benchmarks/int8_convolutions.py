"""Convolutional networks in static int8, beside ONNX Runtime's static int8 as it and OpenVINO run it.

All are calibrated on the same pictures, and their top-1 is compared with float32's on crops of other photographs.
Without `--pictures` those are scikit-image's. A model with seeded weights is only timed. Builds are kept, by the
pictures and by opcarve's sources, and a second run only measures.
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
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

import opcarve

PRETRAINED = {
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "efficientnet-b0": "efficientnet_b0.ra_in1k",
    "resnext50": "resnext50_32x4d.a1h_in1k",
}
SEEDED = "regnety_008", "densenet121"
BATCHES = 1, 4
RUNTIMES = "opcarve", "onnxruntime", "openvino"
CALIBRATING, JUDGED, ROUNDS, SECONDS = 64, 400, 5, 0.7
PHOTOGRAPHS = (
    ("astronaut.png", "coffee.png", "coins.png", "gravel.png", "retina.jpg", "clock_motion.png"),
    ("chelsea.png", "motorcycle_left.png", "rocket.jpg", "camera.png", "brick.png", "ihc.png"),
)
"""For calibrating, and for judging."""
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
UNBOUNDED = 100.0
"""Seeded weights magnify any rounding. The peers quantise every layer all the same, and so does opcarve with this."""


def crops(paths, count, smallest):
    """Seeded squares of each picture in turn, of at least the share `smallest` of its shorter side."""
    choose, made = random.Random(0), []
    for number in range(count):
        with Image.open(paths[number % len(paths)]) as picture:
            side = choose.uniform(smallest, 1) * min(picture.size)
            left, top = (choose.uniform(0, size - side) for size in picture.size)
            square = picture.convert("RGB").resize((224, 224), box=(left, top, left + side, top + side))
        made.append(((np.float32(square) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None].copy())
    return made


def pictures(folder):
    if folder is None:
        data = Path(find_spec("skimage").origin).with_name("data")
        first, second = ([data / name for name in names] for names in PHOTOGRAPHS)
        return crops(first, CALIBRATING, 0.3), crops(second, JUDGED, 0.3)
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in Image.registered_extensions())
    if len(paths) <= CALIBRATING:
        sys.exit(f"{folder} has {len(paths)} pictures; give more than {CALIBRATING}")
    random.Random(0).shuffle(paths)
    return crops(paths, CALIBRATING, 0.8), crops(paths[CALIBRATING:], len(paths) - CALIBRATING, 0.8)


def kept(folder, make):
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        (folder / "done").touch()
    return folder


def captured(name, batch):
    import timm_models
    import torch

    from opcarve.capture.pipeline import capture

    if name in PRETRAINED:
        model = timm_models.timm().create_model(PRETRAINED[name], pretrained=True).eval()
    else:
        model, _ = getattr(timm_models, name)()
    return capture(model, (torch.zeros(batch, 3, 224, 224),))


def in_batches(pictures, batch):
    return [np.concatenate(pictures[first : first + batch]) for first in range(0, len(pictures) - batch + 1, batch)]


def quantise_for_peers(name, samples, folder):
    """As ONNX Runtime advises for x86: QDQ, unsigned activations, and signed weights with a scale for each channel."""
    from onnxruntime import quantization

    from opcarve.operators.vendors.onnx import exporters

    class Reader(quantization.CalibrationDataReader):
        feeds = iter({"x": x} for x in samples)

        def get_next(self):
            return next(self.feeds, None)

    exporters.export(captured(name, len(samples[0])).program, folder / "exported.onnx")
    quantization.quant_pre_process(folder / "exported.onnx", folder / "float32.onnx", skip_symbolic_shape=True)
    features = np._core._multiarray_umath.__cpu_features__
    quantization.quantize_static(
        folder / "float32.onnx",
        folder / "int8.onnx",
        Reader(),
        per_channel=True,
        reduce_range=bool(features.get("AVX2") and not features.get("AVX512VNNI")),  # Or its sums saturate.
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    (folder / "exported.onnx").unlink()


def build(name, samples, folder):
    import torch

    given = [(torch.from_numpy(x),) for x in samples]
    options = {"precision": "int8", "samples": given, "error_bound": UNBOUNDED if name in SEEDED else None}
    result = opcarve.build(captured(name, len(samples[0])), out=folder / "build", **options)
    wide = sum(weight.format != "int8" for weight in result.weights)
    facts = {"code_bytes": result.code_bytes, "wide": f"{wide} of {len(result.weights)}"}
    (folder / "facts.json").write_text(json.dumps(facts))


def operations(name):
    """Of one picture, as the direct convolutions count them."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        captured(name, 1).module(torch.zeros(1, 3, 224, 224))
    return counter.get_total_flops()


def opened(runtime, path, threads):
    """A function from a picture to its logits."""
    if runtime == "opcarve":
        return opcarve.load(path, threads=threads)
    if runtime == "openvino":
        from opcarve.operators.vendors.openvino import open_request

        request = open_request(path, threads)
        return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def best_classes(runtime, path, judged, saved):
    if not saved.exists():
        run = opened(runtime, path, 1)
        saved.write_text(json.dumps([int(run(x).argmax()) for x in judged]))
    return np.array(json.loads(saved.read_text()))


def milliseconds(runtime, path, threads, x):
    run, times = opened(runtime, path, threads), []
    end = time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end or len(times) < 10:
        run(x)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[len(times) // 4 :])


def timed(paths, threads, x):
    """Each runtime's time in each round. They take turns, each in a process of its own so that none spins on."""
    found = {runtime: [] for runtime in paths}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for number in range(ROUNDS):
            for runtime in np.roll(RUNTIMES, number).tolist():
                found[runtime].append(pool.submit(milliseconds, runtime, paths[runtime], threads, x).result())
    return found


def digest(parts):
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:12]


def prepared(name, samples, cache):
    """The path of each runtime's model, and of the float32 one."""
    sources = (Path(opcarve.__file__).parent / "native").rglob("*.*")
    version = digest(path.read_bytes() for path in sorted(sources) if path.suffix != ".pyc")
    stem = f"{name}-{len(samples[0])}"
    theirs = kept(cache / f"{stem}-peers", lambda folder: quantise_for_peers(name, samples, folder))
    ours = kept(cache / f"{stem}-{version}", lambda folder: build(name, samples, folder))
    paths = {"opcarve": ours / "build", "onnxruntime": theirs / "int8.onnx", "openvino": theirs / "int8.onnx"}
    return paths, theirs / "float32.onnx"


def agreement(paths, float32, judged):
    """Each runtime's share of top-1 classes that are float32's."""
    exact = best_classes("onnxruntime", float32, judged, float32.with_suffix(".json"))
    classes = (
        best_classes(runtime, path, judged, path.with_name(f"{runtime}.json")) for runtime, path in paths.items()
    )
    return " / ".join(f"{np.mean(own == exact):.1%}" for own in classes)


def compare(name, samples, judged, cache, limits):
    for batch in BATCHES:
        paths, float32 = prepared(name, in_batches(samples, batch), cache)
        facts = json.loads(paths["opcarve"].with_name("facts.json").read_text())
        top1 = agreement(paths, float32, judged) if name in PRETRAINED and batch == 1 else ""
        for threads in (1, 2):
            rounds = timed(paths, threads, in_batches(judged, batch)[0])
            medians = [statistics.median(rounds[runtime]) for runtime in RUNTIMES]
            ratios = [min(theirs) / ours for ours, *theirs in zip(*map(rounds.get, RUNTIMES), strict=True)]
            floor_ms = batch * operations(name) / limits.peak_gflops(threads, "int8") / 1e6
            cells = [name, batch, threads, *(f"{median:.2f}" for median in medians)]
            cells += [f"{statistics.median(ratios):.2f}×", f"{min(ratios):.2f}–{max(ratios):.2f}"]
            cells += [f"{floor_ms / medians[0]:.0%}", top1, facts["wide"], f"{facts['code_bytes'] / 1e3:.0f}"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    from opcarve.benchmarking.roofline import RooflineProbe

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*PRETRAINED, *SEEDED])
    parser.add_argument("--pictures", type=Path, help="a folder of photographs, such as ImageNet's")
    parser.add_argument("--cache", type=Path, default=Path("out/int8-convolutions"))
    arguments = parser.parse_args()
    samples, judged = pictures(arguments.pictures)
    cache = arguments.cache / digest(x.data for x in (*samples, *judged))
    limits = RooflineProbe(cache / "roofline")
    print(f"| Model | Batch | Threads | {' | '.join(RUNTIMES)} | Ratio | By round | Roofline | Top-1 | Wider | kB |")
    print("|---|" + "--:|" * 11)
    for name in arguments.models:
        compare(name, samples, judged, cache, limits)
