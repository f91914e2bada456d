"""task.json, which says how a build turns raw inputs into answers, and what is reported of a task."""

from dataclasses import dataclass

FORMAT = 1
FILE = "task.json"
KIND = "opcarve-task"
TASKS = ("embed", "classify", "generate", "transcribe")
"""Each has a module of its name in `opcarve.tasks`, which builds it, and in `opcarve.runtime.tasks`, which runs it."""


@dataclass(frozen=True, kw_only=True)
class TaskVerification:
    """The finished folder against the task's reference, on the same raw inputs."""

    task: str
    reference: str
    """What gave the expected answers."""
    samples: int
    equal: int
    """How many answers were the reference's. In float32 that is all of them, or the build is refused."""
    max_error: float | None
    """The largest absolute difference of an embedding's element or a score. None where answers are text."""
    notes: tuple[str, ...] = ()
    """Each setting in the model's files that is not honoured, and each limit that the reference does not have."""
