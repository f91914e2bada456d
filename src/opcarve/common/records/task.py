"""The constants of task.json, which says how a build turns raw inputs into answers, and the reports on a task."""

from dataclasses import dataclass

FORMAT = 3
FILE = "task.json"
KIND = "opcarve-task"


@dataclass(frozen=True, kw_only=True)
class TaskQuality:
    """This says how near a quantised build's answers are to the reference's, by the measure that suits its task."""

    measure: str
    figure: float
    bound: float
    """The worst figure that passes: `--task-bound`, or the measure's default."""
    ok: bool


@dataclass(frozen=True, kw_only=True)
class TaskVerification:
    """This is the result of comparing the finished folder with the task's reference, on the same raw inputs."""

    task: str
    reference: str
    """What gave the expected answers."""
    samples: int
    equal: int
    """How many answers were the reference's. In float32 that is all of them, or the build is refused."""
    max_error: float | None
    """The largest absolute difference of an embedding's element or a score. None where answers are text."""
    notes: tuple[str, ...] = ()
    """Each limit that the reference does not have."""
    ignored: tuple[str, ...] = ()
    """The settings that `--ignore` took out of both the build and the reference."""
    quality: TaskQuality | None = None
    """None in float32, where every answer must be equal."""
