"""`bench --task`: a task's speed, start, memory and answers beside those of the libraries that people use for it."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from opcarve.api.bench import ROUNDS, check_counts, writable_folder
from opcarve.api.build import build, check_precision
from opcarve.benchmarking.machine import processor, usable_cores
from opcarve.benchmarking.tasks.peers import choose_peers, reference_name
from opcarve.benchmarking.tasks.rounds import TaskProcess, run_rounds
from opcarve.capture.sources.model_paths import model_of
from opcarve.common.paths import user_path
from opcarve.common.records.bench import OURS, TaskBenchResult
from opcarve.common.task_registry import AUTO
from opcarve.errors import InputError
from opcarve.reference.raw_samples import read_raw_samples
from opcarve.runtime.folder import read_manifest
from opcarve.tasks.benchmark import Job
from opcarve.tasks.building import check_task_name, choose_task
from opcarve.tasks.parts import workload_module
from opcarve.tasks.shared.checkpoint import Checkpoint


def _interpreters(python: Mapping[str, str | os.PathLike[str]], names: Sequence[str]) -> dict[str, str]:
    """Return the absolute path of the Python that `--python` gives each runtime."""
    interpreters = {}
    for name, path in python.items():
        if name not in names:
            raise InputError(f"--python names {name!r}, which is not measured; choose from {', '.join(names)}")
        program = shutil.which(user_path(path))
        if program is None:
            raise InputError(f"--python: {path} is no program; give the bin/python of an environment")
        interpreters[name] = os.fspath(Path(program).absolute())
    return interpreters


def _manifest_of_task(model: object) -> dict[str, Any] | None:
    """Return the manifest if `model` is the folder of a build, which must have a task, and otherwise None."""
    if not isinstance(model, str | os.PathLike) or not os.path.isfile(user_path(model) / "manifest.json"):  # noqa: PTH113
        return None
    manifest = read_manifest(user_path(model))
    if not manifest.get("task"):
        raise InputError(f"the build in {model} has no task; give its model, or build it again with --task")
    return manifest


def bench_task(
    model: str | os.PathLike[str],
    task: str = AUTO,
    *,
    samples: Any = None,
    against: str | Sequence[str] = (),
    threads: int = 0,
    rounds: int = ROUNDS,
    cpu: str = "native",
    precision: str = "float32",
    keep: str | os.PathLike[str] | None = None,
    python: Mapping[str, str | os.PathLike[str]] | None = None,
) -> TaskBenchResult:
    """Time a task on `samples`, beside its reference and the peers in `against`, each in a process of its own.

    `model` is a Hugging Face model, or a build of one with a task. `python` gives, by a runtime's name, the interpreter
    of another environment to run it in. `keep` names a folder in which the peers' converted models outlive the call.
    """
    check_counts(threads, rounds)
    check_precision(precision)
    check_task_name(task)
    manifest = _manifest_of_task(model)
    if manifest:
        if task not in (AUTO, manifest["task"]) or precision not in ("float32", manifest["precision"]):
            raise InputError(
                f"the build in {model} can {manifest['task']}, in {manifest['precision']}; "
                "give --task auto and no --precision, or give its model"
            )
        task, precision = manifest["task"], manifest["precision"]
    raw_samples = read_raw_samples(samples)
    checkpoint = Checkpoint(model_of(manifest) if manifest else model)
    chosen = choose_task(task, checkpoint)
    names = choose_peers(chosen, against)
    interpreters = _interpreters(python or {}, names)
    kept_models = None if keep is None else writable_folder(keep)
    workload = workload_module(chosen).workload(checkpoint, raw_samples)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opcarve-bench-")))
        folder = user_path(model).absolute() if manifest else scratch / "build"
        if not manifest:
            build(model, out=folder, task=chosen.name, cpu=cpu, precision=precision)
        job = Job(
            task=chosen,
            model=stack.enter_context(checkpoint.pretrained.plain_folder()).absolute(),
            is_quantised=precision in ("int8", "int4"),
            threads=threads or usable_cores(),
            inputs=workload.inputs,
        )
        processes = []
        for name in names:
            runtime_job = replace(job, model=folder) if name == OURS else job
            process = TaskProcess(name, runtime_job, python=interpreters.get(name), scratch=scratch, keep=kept_models)
            processes.append(stack.enter_context(closing(process)))
        run_rounds(processes, rounds, workload, reference_name(chosen))
    runtimes = {process.name: process.result for process in processes}
    return TaskBenchResult(
        ok=runtimes[OURS].reason is None,
        model=checkpoint.label,
        task=chosen.name,
        precision=precision,
        threads=job.threads,
        rounds=rounds,
        processor=processor(),
        amount=workload.amount,
        unit=workload.unit,
        reference=reference_name(chosen),
        difference=workload.difference_name,
        runtimes=runtimes,
    )
