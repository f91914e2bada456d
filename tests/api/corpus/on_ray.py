"""Jobs on Ray, each compared with the same job here. test_ray.py runs this in a network that has only loopback."""

import logging
import os
import socket
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
import pyarrow.parquet as pq
import pytest

import opcarve
from opcarve.runtime.tasks import embed

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray is tested only where it can reach nothing"

EMBEDDER, TRANSCRIBER = sys.argv[2:4]
embed.MAX_GROUP_TEXTS = 1024


def ray_processes():
    return [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]


def assert_same_as_here(build, corpus, address, **options):
    here = Path(f"{corpus}.here.parquet")
    if not here.exists():
        opcarve.run_corpus(build, corpus, here)
    result = opcarve.run_corpus(build, corpus, "on_ray.parquet", ray=address, overwrite=True, **options)
    assert Path("on_ray.parquet").read_bytes() == here.read_bytes()
    assert result.failed == 1
    return result


@contextmanager
def expecting_a_failure():
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = warnings.append
    logging.getLogger("opcarve").addHandler(handler)
    yield
    assert any("Ray failed" in record.getMessage() for record in warnings), "the kill came after the job's end"


def once(action):
    """Return a progress callback that does something after the first batch."""
    pending = [action]
    return lambda _done, _total: pending and pending.pop()()


@contextmanager
def two_nodes():
    """Yield a cluster and its second node. Each node has one CPU, and a cache of its own."""
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for name in ("first", "second"):
        with patch.dict(os.environ, OPCARVE_CACHE_DIR=str(Path(name).absolute())):
            node = cluster.add_node(num_cpus=1, include_dashboard=False)
    try:
        yield cluster, node
    finally:
        cluster.shutdown()


def whole():
    with two_nodes() as (cluster, _):
        assert_same_as_here(EMBEDDER, "texts.jsonl", cluster.address)
        assert [len(list(Path(name).glob("*/pieces/*/model.weights"))) for name in ("first", "second")] == [1, 1]

        import ray

        ray.init(cluster.address)
        assert_same_as_here(TRANSCRIBER, "recordings", "auto")
        table = pq.read_table("texts.jsonl.here.parquet").slice(0, 1024)
        arguments = {"build": opcarve.share_build(EMBEDDER), "column": "text"}
        dataset = ray.data.from_arrow(table.select(["id", "text"]))
        answered = dataset.map_batches(opcarve.Predictor, fn_constructor_kwargs=arguments, batch_format="pyarrow")
        assert answered.take_all() == table.to_pylist()
        ray.shutdown()


def killed():
    def kill_an_actor():
        next(process for process in ray_processes() if "MapWorker" in " ".join(process.cmdline())).kill()

    with two_nodes() as (cluster, second_node):
        with expecting_a_failure():
            assert_same_as_here(EMBEDDER, "texts.jsonl", cluster.address, progress=once(kill_an_actor))
        kill_a_node = once(lambda: cluster.remove_node(second_node, allow_graceful=False))
        with expecting_a_failure():
            assert_same_as_here(EMBEDDER, "texts.jsonl", cluster.address, progress=kill_a_node)


def local():
    def check_listeners():
        listeners = [connection for connection in psutil.net_connections() if connection.status == psutil.CONN_LISTEN]
        assert {listener.laddr.ip.removeprefix("::ffff:") for listener in listeners} == {"127.0.0.1"}, listeners

    del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # The job must see to that itself.
    environment = dict(os.environ)
    with pytest.raises(SystemExit):
        opcarve.run_corpus(EMBEDDER, "texts.jsonl", "on_ray.parquet", progress=lambda *_: sys.exit())
    with pytest.raises(opcarve.InputError, match=r"cannot use Ray at .*refused"):
        opcarve.run_corpus(EMBEDDER, "texts.jsonl", "on_ray.parquet", ray="127.0.0.1:6379")
    result = assert_same_as_here(EMBEDDER, "texts.jsonl", "local", progress=once(check_listeners))
    assert result.resumed == embed.MAX_GROUP_TEXTS
    assert psutil.wait_procs(ray_processes(), timeout=10)[1] == []
    assert {name: os.environ[name] for name in environment} == environment and "RAY_AUTH_TOKEN" not in os.environ


{"whole": whole, "killed": killed, "local": local}[sys.argv[1]]()
