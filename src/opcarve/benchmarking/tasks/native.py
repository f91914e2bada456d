"""opcarve's own build, through `opcarve.load`."""

from pathlib import Path
from typing import Any

import opcarve
from opcarve.benchmarking.tasks.peers import Job, Session, TaskPeer


def load(job: Job, _: Path) -> Session:
    network: Any = opcarve.load(job.model, job.threads)

    def generate(prompts: list[str], tokens: int) -> list[str]:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return [network.generate(prompt, do_sample=False, **lengths) for prompt in prompts]

    sessions = {
        "embed": Session(network.embed),
        "classify": Session(
            lambda inputs: [best["label"] for (best,) in network.classify(inputs, top_k=1, truncate=True)]
        ),
        "generate": Session(generate, forget=network.reset),
        "transcribe": Session(lambda sounds: [network.transcribe(samples) for samples in sounds]),
    }
    return sessions[job.task]


def settings(job: Job) -> str:
    from opcarve.runtime.folder import read_manifest

    manifest = read_manifest(job.model)
    return f"{manifest['precision']} for {manifest['cpu']}"


PEER = TaskPeer(distribution="opcarve", load=load, settings=settings)
