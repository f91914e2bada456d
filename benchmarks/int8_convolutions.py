"""Static int8 resnet50 and mobilenetv2, beside ONNX Runtime's static int8 as it and OpenVINO run it.

All are calibrated on the same pictures, and their top-1 is compared with float32's on crops of other photographs.
Without `--pictures` those are scikit-image's. mobilenetv2's weights are random, so only its time means anything.
Builds are kept, by the pictures and by opcarve's sources, and a second run only measures.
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

NAMES = "resnet50", "mobilenetv2"
RUNTIMES = "opcarve", "onnxruntime", "openvino"
CALIBRATING, JUDGED, ROUNDS, SECONDS = 64, 400, 5, 0.7
PHOTOGRAPHS = (
    ("astronaut.png", "coffee.png", "coins.png", "gravel.png", "retina.jpg", "clock_motion.png"),
    ("chelsea.png", "motorcycle_left.png", "rocket.jpg", "camera.png", "brick.png", "ihc.png"),
)
"""For calibrating, and for judging."""
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
UNBOUNDED = {"mobilenetv2": 100.0}
"""Random weights magnify any rounding. The peers quantise every layer all the same, and so does opcarve with this."""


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


def captured(name):
    from models import MODELS

    from opcarve.capture.model import capture

    return capture(MODELS[name][0], shapes=MODELS[name][1])


def quantise_for_peers(name, samples, folder):
    """As ONNX Runtime advises for x86: QDQ, unsigned activations, and signed weights with a scale for each channel."""
    from onnxruntime import quantization

    from opcarve.vendors.onnx import exporters

    class Reader(quantization.CalibrationDataReader):
        feeds = iter({"pixel_values": x} for x in samples)

        def get_next(self):
            return next(self.feeds, None)

    exporters.export(captured(name).program, folder / "exported.onnx")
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
    options = {"precision": "int8", "samples": given, "error_bound": UNBOUNDED.get(name)}
    result = opcarve.build(captured(name), out=folder / "build", **options)
    wide = sum(each.format != "int8" for each in result.weights)
    summary = f"{result.code_bytes / 1e3:.0f} kB of code, {result.weight_bytes / 1e6:.1f} MB of weights"
    (folder / "summary").write_text(f"{summary}, {wide} of {len(result.weights)} weights not in int8")


def opened(runtime, path, threads):
    """A function from a picture to its logits."""
    if runtime == "opcarve":
        network = opcarve.load(path, threads=threads)
        return lambda x: network(pixel_values=x)["logits"]
    if runtime == "openvino":
        from opcarve.vendors.openvino import open_request

        request = open_request(path, threads)
        return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"pixel_values": x})[0]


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
    """The median of rounds in which the runtimes take turns, each in a process of its own so that none spins on."""
    found = {runtime: [] for runtime in paths}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for number in range(ROUNDS):
            for runtime in np.roll(RUNTIMES, number).tolist():
                found[runtime].append(pool.submit(milliseconds, runtime, paths[runtime], threads, x).result())
    return {runtime: statistics.median(times) for runtime, times in found.items()}


def digest(parts):
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:12]


def compare(name, samples, judged, cache):
    """Whether opcarve meets its targets."""
    sources = (Path(opcarve.__file__).parent / "native").rglob("*.*")
    version = digest(path.read_bytes() for path in sorted(sources) if path.suffix != ".pyc")
    theirs = kept(cache / f"{name}-peers", lambda folder: quantise_for_peers(name, samples, folder))
    ours = kept(cache / f"{name}-{version}", lambda folder: build(name, samples, folder))
    paths = {"opcarve": ours / "build", "onnxruntime": theirs / "int8.onnx", "openvino": theirs / "int8.onnx"}
    print(f"{name}: {(ours / 'summary').read_text()}")
    met = []
    if name not in UNBOUNDED:
        exact = best_classes("onnxruntime", theirs / "float32.onnx", judged, theirs / "float32.json")
        shares = {
            runtime: np.mean(best_classes(runtime, path, judged, path.with_name(f"{runtime}.json")) == exact)
            for runtime, path in paths.items()
        }
        print(f"  top-1 as float32's, of {len(judged)}:", ", ".join(f"{k} {share:.1%}" for k, share in shares.items()))
        met.append(shares["opcarve"] == max(shares.values()))
    for threads in (1, 2):
        times = timed(paths, threads, judged[0])
        print(f"  threads: {threads};", ", ".join(f"{runtime} {ms:.2f} ms" for runtime, ms in times.items()))
        met.append(times["opcarve"] == min(times.values()))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=NAMES)
    parser.add_argument("--pictures", type=Path, help="a folder of photographs, such as ImageNet's")
    parser.add_argument("--cache", type=Path, default=Path("out/int8-convolutions"))
    arguments = parser.parse_args()
    samples, judged = pictures(arguments.pictures)
    cache = arguments.cache / digest(x.data for x in (*samples, *judged))
    results = [compare(name, samples, judged, cache) for name in arguments.models]
    sys.exit(not all(results))
