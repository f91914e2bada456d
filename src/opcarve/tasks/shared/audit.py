"""The audit of a model's settings: one that would change an answer is honoured, or the build is refused."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from opcarve.errors import InputError, listed


class _RefusalError(InputError):
    """A refusal that already names every cause that the audit has noted."""


class Audit:
    """An audit collects every cause for refusing a task, so that one message names them all."""

    def __init__(self, label: str, ignore: Iterable[str] = ()) -> None:
        self._label = label
        self._asked_to_ignore = dict.fromkeys(ignore)
        self._allowed_to_ignore: set[str] = set()
        self._unhonoured: dict[str, str] = {}
        self._obstacles: list[str] = []

    def note_unhonoured(self, name: str, description: str) -> None:
        """Note something that would change an answer and that the task can go on without, given `--ignore name`."""
        self._unhonoured.setdefault(name, description)

    def note_unhonoured_value(self, name: str, value: Any, file: str) -> None:
        """Note a setting that is not honoured, by its name, its value and the file that states it."""
        self.note_unhonoured(name, f"{name}={value!r:.60} in {file}")

    def note_obstacle(self, description: str, remedy: str) -> None:
        """Note a cause for refusal that `--ignore` cannot lift."""
        line = f"{description}; {remedy}"
        if line not in self._obstacles:
            self._obstacles.append(line)

    def may_ignore(self, names: Iterable[str]) -> None:
        """Go on without these settings too, if the model has them. `--like` names those of the earlier build."""
        self._allowed_to_ignore.update(names)

    def ignores(self, name: str) -> bool:
        """Return whether the user gave `--ignore name`."""
        return name in self._asked_to_ignore or name in self._allowed_to_ignore

    @property
    def ignored(self) -> tuple[str, ...]:
        """The settings that the model has and the user chose to go on without."""
        return tuple(name for name in self._unhonoured if self.ignores(name))

    @property
    def is_refused(self) -> bool:
        """Whether any cause for refusal has been noted and not ignored."""
        return bool(self._obstacles) or not all(map(self.ignores, self._unhonoured))

    def raise_if_refused(self) -> None:
        """Raise one InputError that names every cause for refusal so far, if there is any."""
        if not self.is_refused:
            return
        refused = {name: description for name, description in self._unhonoured.items() if not self.ignores(name)}
        lines = [*self._obstacles, *(f"{description} is not honoured" for description in refused.values())]
        message = f"the task would not give the answers of {self._label}:" + "".join(f"\n  {line}" for line in lines)
        if refused:
            flags = " ".join(f"--ignore {name}" for name in refused)
            message += f"\nto go on without, and get other answers, give the build {flags}"
        raise _RefusalError(message)

    @contextmanager
    def reporting_all_causes(self) -> Iterator[None]:
        """If the work inside is refused for any other cause, name the ones noted so far along with it."""
        try:
            yield
        except InputError as error:
            if self.is_refused and not isinstance(error, _RefusalError):
                self._obstacles.append(str(error))
                self.raise_if_refused()
            raise

    def finish(self) -> None:
        """Raise for any cause for refusal, and for a name in `--ignore` that by now is known to match nothing."""
        self.raise_if_refused()
        if unused := [name for name in self._asked_to_ignore if name not in self._unhonoured]:
            raise InputError(
                f"--ignore names {listed(unused)}, and {self._label} has no such setting that the task can go without; "
                "correct the name, or leave it out"
            )


def attributes_read(reader: type, variable: str) -> set[str]:
    """Return the attributes that the source of the class `reader` and of its bases reads from a variable.

    This tells a setting that the reference reads and we do not know from a key that nothing reads. The source is that
    of the installed release, so a setting that a later one adds is found too.
    """
    pattern = re.compile(rf"""\b{variable}\.(\w+)|attr\(\s*(?:self\.)?{variable},\s*["'](\w+)["']""")
    names: set[str] = set()
    for base in reader.__mro__:
        with suppress(TypeError, OSError):  # Built-in classes have no source.
            names.update(dotted or quoted for dotted, quoted in pattern.findall(_method_sources(base)))
    return names


@cache
def _method_sources(reader: type) -> str:
    """Return the source of a class's methods. `inspect.getsource` of the class would parse its whole module."""
    members = (getattr(member, "fget", member) for member in vars(reader).values())
    functions = (inspect.unwrap(member) for member in members if callable(member) or isinstance(member, classmethod))
    return "\n".join(inspect.getsource(function) for function in functions if inspect.isfunction(function))
