"""A job's answers, computed by Ray Data.

One task on the driver's node reads the corpus, and makes a block of each batch. A pool of actors answers the blocks,
and they come back in order. So a batch holds the same rows as in a local job, and only the driver needs the files.
"""

import logging
import os
import pickle
import secrets
import signal
import site
import socket
import tempfile
import threading
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from opcarve.api.corpus.inputs import with_file_contents
from opcarve.api.corpus.journal import deserialise, serialise
from opcarve.api.corpus.predictor import Predictor
from opcarve.api.corpus.shared_build import SharedBuild, share_build
from opcarve.api.corpus.source import Source
from opcarve.common import cache
from opcarve.errors import InputError, cause_of

log = logging.getLogger(__name__)

LOCAL, AUTO = "local", "auto"
_CONNECT_SECONDS = 10
MAX_ATTEMPTS = 3
"""A job is given up when Ray has failed so often in a row without finishing a batch."""


def _block(index: int, payload: bytes) -> pa.Table:
    """Return a batch as a block of one row, which Ray can neither split nor reorder."""
    return pa.table({"index": [index], "payload": pa.array([payload], pa.large_binary())})


def _unpacked(blocks: pa.Table) -> Iterator[tuple[int, bytes]]:
    return zip(blocks["index"].to_pylist(), blocks["payload"].to_pylist(), strict=True)


def _read_requests(source: Source, first_batch: int) -> Iterator[pa.Table]:
    for index, rows in islice(enumerate(source.batches()), first_batch, None):
        yield _block(index, pickle.dumps(with_file_contents(source.request(rows), source.inputs)))


class _Requests(ray.data.Datasource):  # type: ignore[misc]
    """The requests of a corpus from one batch on, which are read on the driver's node."""

    def __init__(self, source: Source, first_batch: int) -> None:
        super().__init__()
        self._read = partial(_read_requests, source, first_batch)

    @property
    def supports_distributed_reads(self) -> bool:
        return False

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_args: Any, **_kwargs: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ray.data.ReadTask(self._read, unknown)]


class _Actor:
    def __init__(self, build: SharedBuild, threads: int, options: Mapping[str, Any]) -> None:
        self._predictor = Predictor(build, threads=threads, **options)

    def __call__(self, blocks: pa.Table) -> Iterator[pa.Table]:
        for index, request in _unpacked(blocks):
            yield _block(index, serialise(self._predictor.answer(pickle.loads(request))).to_pybytes())


def _start_local_instance(stack: ExitStack, **options: Any) -> None:
    """Start Ray for this process alone: on loopback, behind a token of its own, and without calls to any other host."""
    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opcarve-ray-")))
    # Even with its usage reports off, Ray asks the clouds' metadata servers where it is, unless its home has this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    private = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
    stack.enter_context(patch.dict(os.environ, private))
    # Ray listens on loopback alone where it forms no clusters. This process has read that variable already.
    stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    for_children = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "OPCARVE_CACHE_DIR": str(cache.root().absolute()),
    }
    with patch.dict(os.environ, for_children):
        ray.init(LOCAL, include_dashboard=False, **options)


def _require_listener(address: str) -> None:
    """Raise at once if nothing listens at the address, where Ray would try again and again."""
    location = urlsplit(f"//{address}")
    if location.port is None:
        raise InputError("the address has no port")
    socket.create_connection((location.hostname, location.port), _CONNECT_SECONDS).close()


@contextmanager
def _connection(address: str) -> Iterator[None]:
    """Connect to Ray for the block, or with the address `auto` use the connection that this process has."""
    if ray.is_initialized():
        if address != AUTO:
            raise InputError("this process is connected to Ray already; pass ray='auto' to use that cluster")
        yield
        return
    is_verbose = log.isEnabledFor(logging.DEBUG)
    level = logging.INFO if is_verbose else logging.CRITICAL
    with ExitStack() as stack:
        stack.enter_context(patch.object(logging.getLogger("ray.data"), "level", level))
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            if address == LOCAL:
                _start_local_instance(stack, logging_level=level, log_to_driver=is_verbose)
            else:
                if address != AUTO:
                    _require_listener(address)
                ray.init(address, logging_level=level, log_to_driver=is_verbose)
        except Exception as error:  # Ray raises many kinds, and Exception itself.
            remedy = "give the HOST:PORT of a cluster that this machine is a node of, or local"
            raise InputError(f"cannot use Ray at {address}: {cause_of(error)}; {remedy}") from error
        stack.callback(ray.shutdown)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own handler there.
        yield


def _actor_count(threads: int) -> int:
    """Return how many actors the living nodes can hold. A cluster with no CPUs is asked for one, and may scale up."""
    cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    if 0 < max(cpus) < threads:
        raise InputError(f"--threads is {threads}, and no node has more than {max(cpus)} CPUs; give fewer")
    return max(1, sum(count // threads for count in cpus))


def _dataset(requests: _Requests, actors: int, threads: int, actor_arguments: tuple[Any, ...]) -> ray.data.Dataset:
    dataset = ray.data.read_datasource(requests, override_num_blocks=1, num_cpus=0)
    context = dataset.context
    context.execution_options.preserve_order = True
    context.target_max_block_size = 1  # Otherwise Ray would join small batches into one block, for one actor.
    context.execution_no_progress_timeout_s = -1  # One long recording may take hours.
    context.enable_progress_bars = context.print_on_execution_start = False
    # A restarted actor keeps its tasks while it waits for a CPU, which on a full cluster that has lost a node is for
    # ever. So a death fails the dataset, and `_answers` starts another on the nodes that are left.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # Nothing else sets max_restarts.
    return dataset.map_batches(
        _Actor,
        fn_constructor_args=actor_arguments,
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=actors, initial_size=actors),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=threads,
        max_restarts=0,
    )


def _last_line(error: Exception) -> str:
    """Return the cause of an error from a worker, which Ray puts after the worker's traceback."""
    return next(filter(None, map(str.strip, reversed(str(error).splitlines()))), type(error).__name__)


def _answers(predictor: Predictor, source: Source, next_batch: int, threads: int) -> Generator[pa.Table, None, None]:
    actor_arguments = share_build(predictor.network.folder), threads, predictor.options
    batch_count = sum(1 for _ in source.batches())
    failures = 0
    while next_batch < batch_count:
        actors = min(_actor_count(threads), batch_count - next_batch)
        log.info("actors on Ray: %d", actors)
        try:
            dataset = _dataset(_Requests(source, next_batch), actors, threads, actor_arguments)
            for blocks in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for index, answers in _unpacked(blocks):
                    if index != next_batch:
                        raise RuntimeError(f"batch {index} came in the place of batch {next_batch}")
                    next_batch, failures = next_batch + 1, 0
                    yield deserialise(answers)
            if next_batch < batch_count:
                raise RuntimeError(f"batch {next_batch} never came")
        except Exception as error:  # Ray raises a worker's error as that error's own type.
            failures += 1
            if failures == MAX_ATTEMPTS:
                raise InputError(
                    f"the job failed on Ray {MAX_ATTEMPTS} times in a row: {_last_line(error)}; check that every node "
                    "has opcarve, the task's extras and enough memory"
                ) from error
            log.warning("Ray failed, and the job goes on from its last finished batch: %s", _last_line(error))


@contextmanager
def answers_from_ray(
    address: str, predictor: Predictor, source: Source, first_batch: int, threads: int
) -> Iterator[Iterator[pa.Table]]:
    """Yield an iterator over the answers to each batch from `first_batch` on, from actors of so many threads."""
    with _connection(address), closing(_answers(predictor, source, first_batch, threads)) as answers:
        yield answers
