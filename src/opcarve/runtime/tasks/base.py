"""What the loaded builds of all tasks share."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from opcarve.common.records import task as task_file
from opcarve.errors import InputError, first_line
from opcarve.runtime.folder import damaged
from opcarve.runtime.locks import ForkSafeLock
from opcarve.runtime.network import Network
from opcarve.runtime.upgrade import upgrade_task_settings

MAX_FILE_BYTES = 256 << 20

Progress = Callable[[float, float], None]
"""Gets how much of the work is done, and how much there is."""


@dataclass(frozen=True, kw_only=True)
class Listener:
    """Who hears of a task's work before it has ended."""

    text: Callable[[str], None] = lambda _: None
    """Gets each piece of a reply or a transcript as it comes."""
    progress: Progress = lambda _done, _total: None


class TaskNetwork(Network):
    """A network that does one task. Its entries can still be called on arrays."""

    task: ClassVar[str]
    settings: dict[str, Any]
    """What the build wrote down for this task in task.json."""

    def __init__(
        self, folder: str | os.PathLike[str], threads: int = 0, cpu: str | None = None, *, check_weights: bool = True
    ) -> None:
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
        """Read `settings` and the task's files. What is kept must survive `copy.deepcopy` and pickling."""

    @property
    def turn(self) -> ForkSafeLock:
        """Held over calls of entries that belong together, so that no other thread's come between them."""
        return self._context.lock

    def read_file(self, name: str) -> bytes:
        try:
            if (self.folder / name).stat().st_size > MAX_FILE_BYTES:
                raise damaged(self.folder, f"{name} is past the limit of {MAX_FILE_BYTES >> 20} MiB")
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise damaged(self.folder, f"{name} cannot be read ({error.strerror})") from error

    answer: Callable[..., list[Any]]
    """`answer(listener, **given)` is what `opcarve run` does: it returns one answer for each input, as JSON has it.

    Its keywords are named after the flags that the task takes. `text`, `pair`, `image` and `audio` are lists.
    """

    def _other_task(self, asked: str) -> InputError:
        return InputError(
            f"the build in {self.folder} can {self.task}, not {asked}; call {self.task}, or build with --task {asked}"
        )

    def embed(self, *args: Any, **kwargs: Any) -> Any:
        raise self._other_task("embed")

    def classify(self, *args: Any, **kwargs: Any) -> Any:
        raise self._other_task("classify")

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        raise self._other_task("generate")

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[str]:
        raise self._other_task("generate")

    def transcribe(self, *args: Any, **kwargs: Any) -> Any:
        raise self._other_task("transcribe")
