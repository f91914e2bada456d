"""What `bench` does with a task's workload and peers, in this process and without the timing rounds."""

from opcarve.benchmarking.tasks.peers import find_peer, reference_name
from opcarve.common.records.bench import OURS
from opcarve.common.task_registry import find_task
from opcarve.tasks.benchmark import Job
from opcarve.tasks.parts import workload_module
from opcarve.tasks.shared.checkpoint import Checkpoint


def take_turns(task_name, model, build, samples):
    """Give a build and its reference one turn each. Return the workload, the build's turn, and their difference."""
    task = find_task(task_name)
    workload = workload_module(task).workload(Checkpoint(model), samples)
    turns = []
    for name, folder in ((OURS, build), (reference_name(task), model)):
        job = Job(task=task, model=folder, is_quantised=False, threads=1, inputs=workload.inputs)
        session = find_peer(task, name).load(job, folder)
        session.first_answer(job.inputs)
        turns.append(session.take_turn(job.inputs))
    ours, reference = turns
    return workload, ours, workload.difference(ours.answers, reference.answers)
