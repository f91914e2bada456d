"""The runtimes that `bench` times as classifiers. Each answers an input with its best label."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opcarve.tasks.benchmark import Job, Session, transformers_peer


def own_session(network: Any) -> Session:
    """Return the session of a loaded build."""
    truncate = None if network.takes_pictures else True
    return Session(lambda inputs: [best["label"] for (best,) in network.classify(inputs, top_k=1, truncate=truncate)])


def _load_pipeline(job: Job) -> Session:
    from transformers import pipeline

    takes_pictures = isinstance(job.inputs[0], Path)
    pipeline_task: Any = "image-classification" if takes_pictures else "text-classification"
    classifier = pipeline(pipeline_task, str(job.model), dtype="float32", device="cpu")

    def classify_pictures(paths: Sequence[Path]) -> list[str]:
        return [best["label"] for (best,) in classifier(list(map(str, paths)), top_k=1)]

    def classify_texts(texts: Sequence[Any]) -> list[str]:
        inputs = [text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]} for text in texts]
        return [best["label"] for best in classifier(inputs, truncation=True)]

    return Session(classify_pictures if takes_pictures else classify_texts)


PEERS = {"transformers": transformers_peer(_load_pipeline)}
