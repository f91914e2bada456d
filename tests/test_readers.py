"""A damaged file is read or refused with a message: no reader of ours raises anything else.

Documents get every odd value at every place. Bytes are damaged at random; `FUZZ_ROUNDS=20000` searches for longer.
"""

import copy
import io
import json
import math
import os
import random
import traceback
import zipfile
from functools import reduce
from operator import getitem

import numpy as np
import pytest
import torch
import yaml

import opcarve
from cases import tiny
from opcarve.api import budgets
from opcarve.api.saved_metrics import read_metrics
from opcarve.capture.sources.archive import open_archive
from opcarve.common.records.census import Kernel, Operator, Snapshot
from opcarve.errors import InputError
from opcarve.native.toolchain.install import check_destination
from opcarve.operators.catalog.snapshots import write_snapshot
from opcarve.operators.execution.packages import is_package
from opcarve.operators.oplists.read import read_list
from opcarve.operators.vendors.pytorch.torchscript import is_torchscript
from opcarve.render.diff import print_diff
from opcarve.render.document import to_json
from opcarve.render.ops import print_ops
from opcarve.runtime.npz import read_inputs

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
ABSENT = object()
ODD = [ABSENT, None, True, -1, 10**400, math.nan, math.inf, "", "a\0\ud800/..", [], [[1]], {}, {"name": [1]}]
PYTORCH_LIST = """
debug_info: ['opcarve selection, format 1, for pytorch']
include_all_operators: false
operators: {aten::relu: {is_root_operator: true, debug_info: [net]}}
kernel_metadata: {relu: [Float]}
"""
ONNX_LIST = b'# opcarve selection, format 1, for onnxruntime\nai.onnx;13,14;Relu{"inputs": {"0": ["float"]}},Add\n'


def _places(value, path=()):
    """Of a list only the first item, since the others are like it."""
    yield path
    children = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, child in children:
        yield from _places(child, (*path, key))


def odd_documents(document):
    for *path, last in filter(None, _places(document)):
        for value in ODD:
            changed = copy.deepcopy(document)
            holder = reduce(getitem, path, changed)
            if value is ABSENT:
                del holder[last]
            else:
                holder[last] = value
            yield changed


def odd_json(document):
    yield from (json.dumps(odd).encode() for odd in odd_documents(document))
    yield from (b'{"format": %s}' % value for value in (b"9" * 5000, b"[" * 100_000))


def odd_bytes(data):
    """Half of the damage is near the ends, where formats keep their headers and tables."""
    rng = random.Random(0)
    for _ in range(ROUNDS):
        changed = bytearray(data)
        for _ in range(rng.choice((1, 1, 2, 8))):
            place = rng.choice((rng.randrange(len(changed)), rng.randrange(-200, 130) % len(changed)))
            length = rng.choice((1, 1, 1, 2, 4))
            new = rng.choice((rng.randbytes(length), b"\xff" * length, bytes(length), bytes([changed[place] ^ 1]), b""))
            changed[place : place + length] = new
        yield bytes(changed)


def assert_read_or_refused(path, contents, read):
    crashes, refused = {}, 0
    for data in contents:
        path.write_bytes(data)
        try:
            read()
        except InputError:
            refused += 1
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "opcarve" in frame.filename]
            crashes[f"{type(error).__name__} at {frames[-1].filename}:{frames[-1].lineno}"] = str(error)[:100]
    assert not crashes, json.dumps(crashes, indent=1)
    assert refused


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return stream.getvalue()


def compare(first, second):
    result = opcarve.diff(first, second)
    print_diff(result)
    to_json(result)


@pytest.fixture(scope="module")
def graph():
    torch.export.save(torch.export.export(*tiny.model()), stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("models/model.json")))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_archives(tmp_path, graph, compression):
    path = tmp_path / "net.pt2"

    def read():
        is_torchscript(path)
        is_package(path)
        open_archive(path).check_members()

    data = zipped({"net/models/model.json": graph[:200], "net/data/é": b"1234"}, compression)
    assert_read_or_refused(path, odd_bytes(data), read)


def test_graphs(tmp_path, graph):
    path, document = tmp_path / "net.pt2", json.loads(graph)
    inner = document["graph_module"]["graph"]
    needed = {"nodes": inner["nodes"], "tensor_values": {"x": inner["tensor_values"]["x"]}}
    document = {"schema_version": document["schema_version"], "graph_module": {"graph": needed}}

    def read():
        result = opcarve.ops(path)
        print_ops(result)
        to_json(result)

    assert_read_or_refused(path, (zipped({"net/models/model.json": graph}) for graph in odd_json(document)), read)


def test_manifests(tmp_path):
    opcarve.build(*tiny.model(), out=tmp_path)
    path = tmp_path / "manifest.json"

    def read():
        check_destination(tmp_path)
        to_json(opcarve.run(tmp_path, threads=1))

    assert_read_or_refused(path, odd_json(json.loads(path.read_bytes())), read)


def test_snapshots(tmp_path):
    whole, path = tmp_path / "whole", tmp_path / "damaged"
    operator = Operator("a::f(Tensor x, int n=1) -> Tensor", "f.cpp:1", False, (Kernel("CPU", "f.cpp:2"),))
    write_snapshot(Snapshot({"torch": "2"}, ("a",), (), (Kernel("Meta", None),), {"a::f": operator}), whole)
    contents = [*odd_json(json.loads(whole.read_bytes())), *odd_bytes(whole.read_bytes())]
    assert_read_or_refused(path, contents, lambda: compare(whole, path))


def test_saved_metrics(tmp_path):
    whole, path = tmp_path / "whole", tmp_path / "damaged"
    result = opcarve.metrics(*tiny.model(), out=whole)
    document = json.loads(whole.read_bytes())
    native = document["compilers"]["native"]
    native["kernels"][0]["uses"] += 1  # So that it is compared and printed.
    native["counters"] = {name: native["counters"][name] for name in ("flops", "data_bytes", "nodes_num_elem")}
    native["reasons"] = {"other": "why"}

    def read():
        compare(whole, path)
        budgets.excesses(result.compilers, {}, read_metrics(path), "baseline")

    assert_read_or_refused(path, odd_json(document), read)

    later = json.loads(whole.read_bytes())
    later["compilers"]["native"]["kernels"][0]["added by a later release"] = 1
    path.write_text(json.dumps(later))
    assert opcarve.diff(whole, path).same


def test_lists(tmp_path):
    path = tmp_path / "list"
    contents = [yaml.safe_dump(odd).encode() for odd in odd_documents(yaml.safe_load(PYTORCH_LIST))]
    contents += [b"operators: " + value for value in (b"!!timestamp x", b"!!bool x", b"!!int ''", b"{? [1]: 2}")]
    contents += [*odd_bytes(ONNX_LIST), *odd_bytes(PYTORCH_LIST.encode())][::4]
    assert_read_or_refused(path, contents, lambda: read_list(path))


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_arrays(tmp_path, save):
    save(stream := io.BytesIO(), np.ones((2, 3), np.float32))
    path = tmp_path / "in.npz"
    assert_read_or_refused(path, odd_bytes(stream.getvalue()), lambda: read_inputs(path, ["x"], ["x"]))


@pytest.mark.parametrize("figure", ["NaN", "Infinity"])
def test_a_baseline_that_nothing_could_exceed_is_refused(tmp_path, figure):
    native = f'{{"counters": {{"flops": {figure}}}, "reasons": {{}}, "kernels": []}}'
    text = f'{{"format": 1, "kind": "metrics", "ok": true, "model": "", "compilers": {{"native": {native}}}}}'
    (tmp_path / "baseline").write_text(text)
    with pytest.raises(InputError, match="a figure is not a number"):
        read_metrics(tmp_path / "baseline")
