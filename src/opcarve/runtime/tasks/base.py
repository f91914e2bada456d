"""The base class of every loaded build that does a task."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from ...common.records import task as task_file
from ...common.task_registry import find_task, task_with_method
from ...errors import InputError, first_line
from ..context import Context
from ..folder import damaged
from ..locks import ForkSafeLock
from ..network import Network
from ..upgrade import upgrade_task_settings
from .rows import RowMapper

MAX_FILE_BYTES = 256 << 20
DEFAULT_MAX_SEQUENCES = 16
_MOST_SEQUENCES = 256

Progress = Callable[[float, float], None]
"""A callback that gets how much of the work is done, and how much there is in all."""


@dataclass(frozen=True, kw_only=True)
class Listener:
    """The callbacks through which `opcarve run` shows a task's work before it has ended."""

    text: Callable[[str], None] = lambda _: None
    """This gets each piece of a reply or a transcript as it comes."""
    shows_text: bool = False
    """Whether anyone sees those pieces. If not, a task is free to work on all its inputs at once."""
    progress: Progress = lambda _done, _total: None
    note: Callable[[str], None] = lambda _: None
    """This gets a message for the user, which is no part of an answer."""


Answerer = Callable[[str, Listener], None]
"""A function that answers the next line of a conversation, and keeps its history."""


def checked_limits(max_sequences: Any, cache_bytes: Any) -> dict[str, int]:
    """Return the limits of a generation engine, or refuse them."""
    if type(max_sequences) is not int or not 1 <= max_sequences <= _MOST_SEQUENCES:
        raise InputError(f"max_sequences is {max_sequences!r:.40}; give 1 to {_MOST_SEQUENCES}")
    if cache_bytes is not None and (type(cache_bytes) is not int or not 1 <= cache_bytes < 2**63):
        raise InputError(f"cache_bytes is {cache_bytes!r:.40}; give a whole number of bytes above 0, or leave it out")
    return {"max_sequences": max_sequences, "cache_bytes": cache_bytes or 0}


class TaskNetwork(Network):
    """A network that does one task. Its entries can still be called on arrays."""

    task: ClassVar[str]
    """The task's name in the registry."""
    output_name: ClassVar[str | None] = None
    """The name of the array in which `opcarve run --output` saves the answers, if they are rows of floats."""
    optional_packages: ClassVar[Mapping[str, str]] = {}
    """The distribution that some of its calls need, for each extra that a wheel of the build offers."""
    settings: dict[str, Any]
    """What the task's recipe wrote in task.json."""

    run_from_flags: Callable[..., list[Any]]
    """`run_from_flags(listener, **flags)` does the work of `opcarve run`, and returns a JSON value for each input.

    Its keywords are those of the task's flags in the registry. Only the flags that the user gave are passed.
    """
    conversation_from_flags: Callable[..., Answerer]
    """`conversation_from_flags(**flags)` starts a conversation, if the registry says that the task converses."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        threads: int = 0,
        cpu: str | None = None,
        *,
        check_weights: bool = True,
        max_sequences: int = DEFAULT_MAX_SEQUENCES,
        cache_bytes: int | None = None,
    ) -> None:
        self.limits = checked_limits(max_sequences, cache_bytes)
        """The limits of the generation engine, for a task that has one."""
        super().__init__(folder, threads, cpu, check_weights=check_weights)
        try:
            document = json.loads(self.read_file(task_file.FILE))
            self.settings = upgrade_task_settings(document, self.folder / task_file.FILE)
            self.set_up()
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise damaged(self.folder, f"{task_file.FILE} cannot be read ({first_line(error)})") from error

    def set_up(self) -> None:
        """Read `settings` and the task's files. Whatever is kept must survive `copy.deepcopy` and pickling."""

    @classmethod
    def required_packages(cls, settings: Mapping[str, Any]) -> list[str]:
        """Return the distributions, beside NumPy, that a build with these settings needs in order to run."""
        return []

    def row_mapper(self, **flags: Any) -> RowMapper:
        """Check the flags that are no inputs, and return how the rows of a corpus are answered under them.

        Unless a task has columns of its own, there is one, with the JSON values of `run_from_flags`.
        """
        task = find_task(self.task)
        assert task is not None
        inputs = tuple(flag for flag in task.flags if flag.is_input)

        def answer(*columns: list[Any]) -> list[list[Any]]:
            given = {flag.keyword: column for flag, column in zip(inputs, columns, strict=False)}
            return [self.run_from_flags(Listener(), **given, **flags)]

        return RowMapper(inputs=inputs, columns={"answer": object}, answer=answer)

    @property
    def context(self) -> Context:
        """The open C context, for a task that has functions of its own in the library."""
        return self._context

    @property
    def lock(self) -> ForkSafeLock:
        """The lock to hold over calls of entries that belong together, so that no other thread's come between."""
        return self._context.lock

    def read_file(self, name: str) -> bytes:
        """Return the content of one of the build's files, or report the build as damaged."""
        path = self.folder / name
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise damaged(self.folder, f"{name} is past the limit of {MAX_FILE_BYTES >> 20} MiB")
            return path.read_bytes()
        except OSError as error:
            raise damaged(self.folder, f"{name} cannot be read ({error.strerror})") from error

    def __getattr__(self, name: str) -> Any:
        """Return an entry, or for a method of another task, a function that says which build it needs."""
        other_task = task_with_method(name)
        if other_task is None or name in vars(self).get("entries", {}):
            return super().__getattr__(name)

        def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
            raise InputError(
                f"the build in {self.folder} can {self.task}, not {other_task.name}; "
                f"call {self.task}, or build with --task {other_task.name}"
            )

        return refuse
